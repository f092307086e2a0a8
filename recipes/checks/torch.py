"""Multiply, differentiate, and exchange an array with NumPy if that is installed."""

from importlib.util import find_spec

import torch

matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
product = matrix @ matrix
product.sum().backward()
assert product.tolist() == [[7, 10], [15, 22]]
assert matrix.grad.tolist() == [[7, 11], [9, 13]]
if find_spec("numpy"):
    assert torch.from_numpy(product.detach().numpy()).sum().item() == 54
