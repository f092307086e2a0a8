"""Match a property of Unicode."""

import regex

assert regex.findall(r"\p{Lu}\p{Ll}+", "an \xc9cole in Paris") == ["\xc9cole", "Paris"]
