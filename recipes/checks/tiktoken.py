"""Encode a text with a vocabulary of bytes and one merge."""

import tiktoken

ranks = {bytes([each]): each for each in range(256)}
ranks[b"ab"] = 256
end = {"<end>": 257}  # old releases need a special token
encoding = tiktoken.Encoding("check", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens=end)
assert encoding.encode("abc ab") == [256, 99, 32, 256]
