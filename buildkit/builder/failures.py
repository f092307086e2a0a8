from buildkit.explain.failures import first_error, known_cures, step_failure

__all__ = ["first_error", "known_cures", "step_failure"]
