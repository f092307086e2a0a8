# run: --with numpy
import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, load_file, save_file

weights = np.random.default_rng(0).random((200, 300), dtype=np.float32)
path = Path(tempfile.mkdtemp(), "model.safetensors")
save_file({"weights": weights, "steps": np.arange(7)}, path, metadata={"by": "test"})

stored = path.read_bytes()
header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
assert header["weights"]["shape"] == [200, 300]
assert np.array_equal(load_file(path)["weights"], weights)
with safe_open(path, framework="numpy") as file:
    assert file.metadata() == {"by": "test"}
    assert np.array_equal(file.get_slice("weights")[10:20], weights[10:20])
try:
    load(stored[:-1])
except SafetensorError:
    pass
else:
    raise AssertionError("a file that was cut short was loaded")
