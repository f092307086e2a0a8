"""Hash and encrypt, with known answers: FIPS 180's for SHA-256, and GCM's test case 2."""

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

digest = hashes.Hash(hashes.SHA256())
digest.update(b"abc")
assert digest.finalize().hex().startswith("ba7816bf8f01cfea414140de5dae2223")
sealed = AESGCM(bytes(16)).encrypt(bytes(12), bytes(16), None)
assert sealed.hex() == "0388dace60b6a392f328c2b971b2fe78ab6e47d42cec13bdf53a67b21257bddf"
