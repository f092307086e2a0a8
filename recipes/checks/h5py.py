"""Write a dataset into a file in memory, and read a part of it."""

import io

import h5py
import numpy as np

memory = io.BytesIO()
with h5py.File(memory, "w") as file:
    file.create_dataset("values", data=np.arange(100.0), chunks=(10,))
with h5py.File(memory, "r") as file:
    assert file["values"][48:51].tolist() == [48, 49, 50]
