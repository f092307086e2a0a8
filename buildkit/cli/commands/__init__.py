"""The commands, by theme. Each only parses, calls and prints."""
