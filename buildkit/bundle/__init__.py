"""Bundle an application with its Python, for any target. `pipeline.py` has the steps in order."""
