"""An enclave's image, for Occlum or Gramine."""

from buildkit.enclave.bundle import Bundle
from buildkit.enclave.instance import run_instance
from buildkit.enclave.pipeline import bundle_wheels

__all__ = ["Bundle", "bundle_wheels", "run_instance"]
