"""Runnable examples of recording and frozen replay."""
