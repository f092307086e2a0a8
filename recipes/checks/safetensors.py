"""Read a tensor from a file's bytes, which needs neither NumPy nor torch."""

import struct

import safetensors

header = b'{"weight":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}}'.ljust(64)
values = struct.pack("<2f", 1.5, -2)
((name, tensor),) = safetensors.deserialize(struct.pack("<Q", len(header)) + header + values)
assert (name, list(tensor["shape"]), bytes(tensor["data"])) == ("weight", [2], values)
