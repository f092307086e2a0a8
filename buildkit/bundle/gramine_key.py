"""Give Gramine the key of the encrypted mounts, before the application starts.

This file is copied into the image, where a .pth file calls it on any Python. It lets one manifest
serve both gramine-sgx and gramine-direct.
"""

import os
from pathlib import Path

TRIAL_KEY = "BUILDKIT_TRIAL_KEY"
"""The key in hex, for gramine-direct. An SGX enclave ignores it, since the host chooses it."""
AUTHORITY = "SECRET_PROVISION_CA_CHAIN_PATH"
"""The certificate that vouches for the key server. Setting it turns provisioning on."""
LIBRARY = "libsecret_prov_attest.so"
_ATTESTATION = Path("/dev/attestation")


def install() -> None:
    """Fetch the key from the key server on SGX, or take the trial key under gramine-direct."""
    trial_key, key = os.environ.pop(TRIAL_KEY, ""), _ATTESTATION / "keys/default"
    if not key.exists():
        return
    # Gramine itself makes this folder, so the host cannot hide the files that SGX adds to it.
    if [each.name for each in _ATTESTATION.iterdir()] == ["keys"]:
        if trial_key:
            key.write_bytes(bytes.fromhex(trial_key))
    elif AUTHORITY in os.environ and not key.read_bytes():  # a child process inherits the key
        import ctypes

        os.environ.update(SECRET_PROVISION_CONSTRUCTOR="1", SECRET_PROVISION_SET_KEY="default")
        ctypes.CDLL(LIBRARY)  # which attests and stores the key, or ends the process
        del os.environ["SECRET_PROVISION_CONSTRUCTOR"]
