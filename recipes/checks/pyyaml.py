"""Parse YAML, through libyaml where the build has it."""

import yaml

loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
assert yaml.load("a: [1, 2.5, text]", loader) == {"a": [1, 2.5, "text"]}
