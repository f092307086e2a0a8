# The recipe's own smoke test, which the build must pass, runs a model against NumPy.
from pathlib import Path

import llama_cpp
import llama_cpp.mtmd_cpp

assert b"OPENMP = 1" in llama_cpp.llama_print_system_info()
libraries = {each.name for each in Path(llama_cpp.__file__).with_name("lib").iterdir()}
assert libraries == {f"lib{name}.so" for name in ("ggml", "ggml-base", "ggml-cpu", "llama", "mtmd")}
try:  # a C++ exception, which the library must catch
    llama_cpp.Llama(llama_cpp.__file__, verbose=False)
except ValueError:
    pass
else:
    raise AssertionError("a Python file was loaded as a model")
