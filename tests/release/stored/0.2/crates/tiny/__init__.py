from tiny import _tiny  # noqa: F401
