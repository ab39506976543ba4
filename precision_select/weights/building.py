"""Making weights: over quantized blocks, and from a dense array converted once."""

import math
from collections.abc import Iterable
from typing import Any

from ..algorithms.method import Method
from ..arrays import require_library
from ..arrays.base import Signature
from ..device.views import Slot
from ..dtypes import DType, parse_dtype, unit_roundoff, working_dtype
from ..errors import BadTypeError, BadValueError, must_be
from ..formats import parse_format
from ..precisions import TRAITS, Guard
from ..specs import parse_shape
from .device_views import value_view
from .encoding import Encoding
from .storing import prepared_on_device, prepared_on_host
from .weight import Weight


def quantized(blocks: Any, format: Any, shape: Iterable[int]) -> Weight:
    """A weight of shape (n, k), or a stack (experts, n, k), over GGUF blocks (uint8), which it does not copy."""
    library = require_library(blocks, "blocks")
    parsed, sizes = parse_format(format, "format"), parse_shape(shape, "shape")
    if len(sizes) < 2:
        raise BadValueError(must_be("shape", "(n, k) or (experts, n, k)", sizes))
    if str(blocks.dtype).removeprefix("torch.") != "uint8":
        raise BadTypeError(f"the dtype of blocks must be uint8; got {blocks.dtype}")
    parsed.check_row(sizes[-1], f"the shape {sizes}")
    stored = (*sizes[:-1], parsed.row_bytes(sizes[-1]))
    given = tuple(blocks.shape)
    # Rows of another length mean a wrong shape, even where the totals agree.
    wrong_rows = len(given) > 1 and given[-1] not in (stored[-1], parsed.block_bytes)
    if math.prod(given) != math.prod(stored) or wrong_rows:
        count = math.prod(stored) // parsed.block_bytes
        raise BadValueError(
            f"blocks must hold {count} {parsed} blocks of {parsed.block_bytes} bytes for shape {sizes}, flat or "
            f"of shape {stored}; got {math.prod(given) / parsed.block_bytes:g} blocks in shape {given}"
        )
    return Weight(library.contiguous(blocks).reshape(stored), sizes, Encoding(parsed, blocks=parsed))


def values_dtype(source: Signature) -> DType:
    """The type of an array, or of the values of a weight on a GPU."""
    if not isinstance(source.detail, Encoding):
        return parse_dtype(source.dtype, "the dtype of array")
    return working_dtype(value_view(Slot.A, source).dtype)


def prepared(array: Any, source: Signature, method: Method) -> Weight:
    """A real (n, k) array, or a weight on a GPU, converted for a precision."""
    library, dtype, traits = source.library, values_dtype(source), TRAITS[method.precision]
    is_lossy = traits.guard_for(dtype) is not Guard.NONE or 2.0**-traits.input_bits > unit_roundoff(dtype)
    encoding = Encoding(dtype, prepared=method.precision, piece=method.stored_number, sketched=is_lossy)
    if source.device is None:
        return Weight(*prepared_on_host(library.to_numpy(array).astype(dtype), library, encoding))
    if not isinstance(array, Weight):
        return Weight(*prepared_on_device(source, library.address(array), 0, encoding))
    stored = prepared_on_device(source, array._address, array._exponents_address, encoding)
    return Weight(*stored._replace(factors=array._factors))
