import json

import ujson

rows = [{"id": n, "text": f"ünï ✓ {n}\n", "third": n / 3, "big": 2**62 + n} for n in range(5000)]
assert json.loads(ujson.dumps(rows)) == rows
assert ujson.loads(json.dumps(rows)) == rows
