"""Compile a loop over an array with LLVM, and run it."""

import numba
import numpy as np


@numba.njit
def sum_of_squares(values):
    total = 0.0
    for value in values:
        total += value * value
    return total


assert sum_of_squares(np.arange(5.0)) == 30
