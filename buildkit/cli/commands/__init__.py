"""The commands. `cli/app.py` finds them here; each only parses, calls and prints."""
