"""Run the model y = Relu(MatMul(x, x)). It is encoded here, since that needs no onnx package."""

import numpy as np
import onnxruntime


def field(number, value):
    """Encode one field of a protobuf message, whose value or length is below 128."""
    if isinstance(value, int):
        return bytes([number << 3, value])
    return bytes([number << 3 | 2, len(value)]) + value


def float_tensor(name):
    return field(1, name) + field(2, field(1, field(1, 1) + field(2, 2 * field(1, field(1, 2)))))


def node(operator, inputs, output):
    return b"".join(field(1, each) for each in inputs) + field(2, output) + field(4, operator)


graph = field(1, node(b"MatMul", [b"x", b"x"], b"p")) + field(1, node(b"Relu", [b"p"], b"y"))
graph += field(2, b"check") + field(11, float_tensor(b"x")) + field(12, float_tensor(b"y"))
model = field(1, 7) + field(7, graph) + field(8, field(2, 13))  # IR version 7, operator set 13

session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
(result,) = session.run(None, {"x": np.array([[1, -2], [3, 4]], dtype=np.float32)})
assert result.tolist() == [[0, 0], [15, 10]]
