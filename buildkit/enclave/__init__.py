"""The files for an Occlum image."""

from buildkit.enclave.bundling import Bundle, bundle_wheels
from buildkit.enclave.instance import occlum_is_installed, run_instance

__all__ = ["Bundle", "bundle_wheels", "occlum_is_installed", "run_instance"]
