"""Reads a NumPy array's layout in compiled code, from the structs of NumPy's C interface.

Asking for it in Python takes 2 µs an array, which would be most of the time of a small call.
"""

import ml_dtypes
import numpy as np

from attngrad.cpu.compiler import inlined
from attngrad.cpu.ir.storage import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64
from attngrad.cpu.ir.tile import Pointer, pointer_at

INT8, INT32, INT64 = np.int8(0), np.int32(0), np.int64(0)  # for `like` arguments
_OBJECT_HEADER = object.__basicsize__
_DATA, _SHAPE, _STRIDES, _DTYPE = 0, 2, 3, 5  # words of PyArrayObject after the header
_CHAR = 9  # byte of PyArray_Descr after the header
_SINGLE, _DOUBLE, _HALF, _BRAIN = (
    ord(np.dtype(kind).char) for kind in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
)


@inlined
def describe(identity: int) -> tuple[int, int, Pointer, Pointer]:
    """(address, storage, shape, strides) of the array with this `id`. The storage of integers means nothing."""
    fields = pointer_at(identity + _OBJECT_HEADER, INT64)
    char = pointer_at(fields[_DTYPE] + _OBJECT_HEADER, INT8)[_CHAR]
    storage = FLOAT32 if char == _SINGLE else FLOAT64 if char == _DOUBLE else FLOAT16 if char == _HALF else BOOL
    storage = BFLOAT16 if char == _BRAIN else storage
    return fields[_DATA], storage, pointer_at(fields[_SHAPE], INT64), pointer_at(fields[_STRIDES], INT64)
