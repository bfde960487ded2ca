"""Reads, describes and writes server files and presets."""
