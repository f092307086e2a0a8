"""Run a tiny generated model with the installed wheel, and check it against NumPy."""

import importlib
import struct
import tempfile
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

WIDTH, HIDDEN, HEADS, LAYERS, EPSILON = 64, 128, 4, 2, 1e-5
VOCABULARY = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PROMPT = [1, *(3 + byte for byte in b"Hello,world")]
# GGUF's codes for the types of values, and its alignment of tensors.
UINT32, INT32, FLOAT32, STRING, ARRAY, ALIGNMENT = 4, 5, 6, 8, 9, 32

Weights = dict[str, Any]


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def random_weights() -> Weights:
    shapes = {"token_embd": (len(VOCABULARY), WIDTH), "output": (len(VOCABULARY), WIDTH)}
    norms = ["output_norm"]
    for layer in (f"blk.{number}" for number in range(LAYERS)):
        shapes |= {f"{layer}.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
        shapes |= {f"{layer}.ffn_{part}": (HIDDEN, WIDTH) for part in ("gate", "up")}
        shapes[f"{layer}.ffn_down"] = (WIDTH, HIDDEN)
        norms += [f"{layer}.attn_norm", f"{layer}.ffn_norm"]
    random = np.random.RandomState(0)
    weights = {name: random.normal(0, shape[1] ** -0.5, shape) for name, shape in shapes.items()}
    weights |= {name: random.uniform(0.5, 1.5, WIDTH) for name in norms}
    return {name: values.astype("<f4") for name, values in weights.items()}


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def array(kind: int, items: list[bytes]) -> bytes:
    return struct.pack("<IIQ", ARRAY, kind, len(items)) + b"".join(items)


def aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % ALIGNMENT)


def write_gguf(path: Path, weights: Weights) -> None:
    sizes = {
        "context_length": 256,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
    }
    kinds = [2, 3, 3] + [6] * 256  # unknown, control and byte tokens
    facts = {
        "general.architecture": struct.pack("<I", STRING) + text("llama"),
        **{f"llama.{name}": struct.pack("<II", UINT32, size) for name, size in sizes.items()},
        "llama.attention.layer_norm_rms_epsilon": struct.pack("<If", FLOAT32, EPSILON),
        "tokenizer.ggml.model": struct.pack("<I", STRING) + text("llama"),
        "tokenizer.ggml.tokens": array(STRING, list(map(text, VOCABULARY))),
        "tokenizer.ggml.token_type": array(INT32, [struct.pack("<i", kind) for kind in kinds]),
    }
    header = b"GGUF" + struct.pack("<IQQ", 3, len(weights), len(facts))
    header += b"".join(text(key) + value for key, value in facts.items())
    data = b""
    for name, values in weights.items():
        header += text(f"{name}.weight")
        header += struct.pack(f"<I{values.ndim}QIQ", values.ndim, *values.shape[::-1], 0, len(data))
        data += aligned(values.tobytes())
    path.write_bytes(aligned(header) + data)


def expected_logits(weights: Weights) -> Any:
    """Llama's forward pass, for each position of the prompt."""
    length, size = len(PROMPT), WIDTH // HEADS
    turns = np.exp(1j * np.outer(np.arange(length), 10_000.0 ** (-np.arange(0, size, 2) / size)))
    future = np.triu(np.full((length, length), -np.inf), 1)

    def normed(rows: Any, name: str) -> Any:
        return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + EPSILON) * weights[name]

    def heads(rows: Any, name: str) -> Any:
        return (rows @ weights[name].T).reshape(length, HEADS, size).swapaxes(0, 1)

    def rotated(rows: Any) -> Any:
        return (rows[..., ::2] + 1j * rows[..., 1::2]) * turns

    state = weights["token_embd"][PROMPT].astype(float)
    for layer in (f"blk.{number}" for number in range(LAYERS)):
        rows = normed(state, f"{layer}.attn_norm")
        query, key, value = (heads(rows, f"{layer}.attn_{part}") for part in "qkv")
        scores = (rotated(query) @ rotated(key).conj().swapaxes(1, 2)).real / size**0.5
        attention = np.exp(scores + future)
        mixed = (attention / attention.sum(-1, keepdims=True)) @ value
        state += mixed.swapaxes(0, 1).reshape(length, WIDTH) @ weights[f"{layer}.attn_output"].T
        rows = normed(state, f"{layer}.ffn_norm")
        gate, up = (rows @ weights[f"{layer}.ffn_{part}"].T for part in ("gate", "up"))
        state += (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.ffn_down"].T
    return normed(state, "output_norm") @ weights["output"].T


def quantize(source: Path, result: Path) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    failed = llama_cpp.llama_model_quantize(bytes(source), bytes(result), settings)
    require(not failed, "the model could not be quantized")


def check(path: Path, expected: Any, tolerance: float) -> None:
    model = llama_cpp.Llama(
        str(path), n_ctx=256, n_threads=2, n_threads_batch=2, logits_all=True, verbose=False
    )
    model.eval(PROMPT)
    error = np.abs(model.scores[: len(PROMPT)] - expected).max()
    require(error < tolerance, f"the logits of {path.name} differ from NumPy's by {error:.3g}")
    answer = model.create_completion("Hello", max_tokens=4, temperature=0)
    require(answer["usage"]["completion_tokens"], f"{path.name} generated no token")
    print(f"{path.name}: logits within {error:.2g} of NumPy's, and it generates tokens")
    model.close()


def main() -> None:
    print(f"llama-cpp-python {llama_cpp.__version__}")
    print(llama_cpp.llama_print_system_info().decode())
    importlib.import_module("llama_cpp.mtmd_cpp")  # loads the library for images and sound
    weights = random_weights()
    expected = expected_logits(weights)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(exact := Path(folder, "f32.gguf"), weights)
        check(exact, expected, 0.02)  # the logits' deviation is 1, and attention is in 16 bits
        quantize(exact, small := Path(folder, "q8_0.gguf"))
        check(small, expected, 0.25)


if __name__ == "__main__":
    main()
