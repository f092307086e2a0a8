"""What went into a wheel, and whether the same inputs give it again."""
