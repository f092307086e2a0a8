"""The judgements on a survey. None reads a file or starts a program."""
