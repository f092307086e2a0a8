# wheel: --native-library libyaml
import yaml

assert yaml.__with_libyaml__
rows = [{"id": n, "text": f"ünï ✓ {n}\n", "third": n / 3, "tags": [None, True]} for n in range(300)]
text = yaml.dump(rows, Dumper=yaml.CSafeDumper)
assert yaml.load(text, Loader=yaml.CSafeLoader) == rows == yaml.safe_load(text)
