"""An enclave's image, for Occlum or Gramine."""

from buildkit.enclave.bundle import Bundle
from buildkit.enclave.bundling import bundle_wheels
from buildkit.enclave.instance import run_instance

__all__ = ["Bundle", "bundle_wheels", "run_instance"]
