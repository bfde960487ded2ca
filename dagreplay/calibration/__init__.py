"""Fits a server file to measured runs."""
