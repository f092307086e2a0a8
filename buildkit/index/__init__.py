"""Talk to Python package indexes: find files, resolve for a target, and install."""
