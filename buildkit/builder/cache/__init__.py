"""Waiting less: tuned builds, caches, other machines, and where the time went."""
