"""Load a tokenizer, and encode a text."""

import json

from tokenizers import Tokenizer

model = {"type": "WordLevel", "vocab": {"good": 0, "film": 1, "?": 2}, "unk_token": "?"}
parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
tokenizer = Tokenizer.from_str(json.dumps({**parts, "model": model}))
if hasattr(tokenizer, "compile"):  # from release 1.0 on
    tokenizer = tokenizer.compile()
assert list(tokenizer.encode("film good plot").ids) == [1, 0, 2]
