"""Wait for the service on the given port, and check two of its predictions."""

import json
import sys
import time
from urllib.error import URLError
from urllib.request import urlopen


def predict(a, b):
    while True:
        try:
            with urlopen(f"http://localhost:{sys.argv[1]}/predict?a={a}&b={b}") as answer:
                return json.load(answer)["probability"]
        except URLError as error:
            if not isinstance(error.reason, OSError):
                raise
            time.sleep(0.2)


high, low = predict(0.8, -0.8), predict(-0.8, 0.8)
assert high > 0.9 > 0.1 > low, (high, low)
print(f"predicted {high:.3f} and {low:.3f}")
