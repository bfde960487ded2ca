"""The commands that replay a trace: simulate, run and demo."""
