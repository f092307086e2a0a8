"""Write and read JSON."""

import orjson

assert orjson.dumps({"a": [1, 2.5, None]}) == b'{"a":[1,2.5,null]}'
assert orjson.loads(b'["\\u00e9", 1e3]') == ["\xe9", 1000]
