"""The SQLite file of frozen inputs, and how it is written."""
