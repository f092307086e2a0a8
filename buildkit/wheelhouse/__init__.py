"""Gather a whole application's wheels for a target. `pipeline.py` has the steps in order."""
