"""Scripts that run inside the sandbox, where buildkit cannot be imported."""
