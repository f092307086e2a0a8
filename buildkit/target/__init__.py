"""The description of the machine that a build is for."""
