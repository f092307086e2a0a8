"""Native libraries with no Python project. They pass through the pipeline inside a wheel."""
