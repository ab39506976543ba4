"""Reading the user's matrices. No pickle is ever loaded."""

import io
from typing import Any

import numpy as np

from ..dtypes import ACCEPTED, find_dtype
from ..errors import BadTypeError, BadValueError


def load_npy(path: str) -> Any:
    with open(path, "rb") as file:
        start = file.read(len(np.lib.format.MAGIC_PREFIX))
        # A pipe can be read only once.
        piped = None if file.seekable() else io.BytesIO(start + file.read())
    if start != np.lib.format.MAGIC_PREFIX:
        found = "an archive of several arrays" if start.startswith(b"PK") else "something else"
        raise BadValueError(f"{path} must be a .npy file, as numpy.save writes; got {found}")
    try:
        # Mapping checks the header's size against the file's before any memory is taken.
        array = np.load(piped or path, mmap_mode=None if piped else "r", allow_pickle=False)
    except Exception as error:  # a damaged header fails in NumPy's tokenizer or parser, with their types
        cause = "it holds pickled objects" if "object" in str(error).lower() else f"it is damaged ({error})"
        raise BadValueError(f"{path} cannot be read: {cause}") from error
    dtype = find_dtype(array.dtype)
    if dtype is None:
        hint = " (numpy.save does not record bfloat16: save it as float32)" if array.dtype == "V2" else ""
        raise BadTypeError(f"the dtype of {path} must be {ACCEPTED}; got {array.dtype}{hint}")
    return np.array(array, dtype)
