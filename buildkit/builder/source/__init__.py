"""Find, fetch, copy and patch the source of a build, and read the project's own settings."""
