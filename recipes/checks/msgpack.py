"""Pack and unpack a value."""

import msgpack

assert msgpack.packb([1, "a", None]) == b"\x93\x01\xa1a\xc0"
assert msgpack.unpackb(b"\x92\xcd\x01\x00\xc3") == [256, True]
