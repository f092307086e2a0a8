"""Make published binaries run on an older glibc, with nothing of theirs compiled again."""
