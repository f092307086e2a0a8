"""The checks that turn a survey into findings. None reads a file or starts a program."""
