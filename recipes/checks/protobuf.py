"""Encode and decode a message."""

from google.protobuf.duration_pb2 import Duration

assert Duration(seconds=150).SerializeToString() == b"\x08\x96\x01"
assert Duration.FromString(b"\x08\x96\x01\x10\x07").nanos == 7
