"""What a block says of products, as attributes which the compiler reads again before each run.

They are the block's `terms`, and the `op` and `in_attention` of the named model's module that is running: both are ""
where none is. See torch/compiled_settings.py.
"""

import functools
import json
import sys
from typing import Any

from ...torch.module_stack import innermost
from ..active_blocks import current_block
from .fp32_requests import devices_in_fp32


def __getattr__(name: str) -> Any:
    if name not in ("terms", "op", "in_attention"):
        raise AttributeError(name)
    if (block := current_block()) is None:
        return _text_of("", False, False, ()) if name == "terms" else ""
    if name == "terms":
        return _text_of(block.naming, block.fast, block.terms.finds_modules, devices_in_fp32(block))
    origin = innermost(sys._getframe(), block.origins) if block.origins else None
    return getattr(origin, name) if origin else ""


@functools.lru_cache(maxsize=64)
def _text_of(naming: str, fast: bool, finds_modules: bool, in_fp32: tuple[str, ...]) -> str:
    return json.dumps({"naming": naming, "fast": fast, "finds_modules": finds_modules, "in_fp32": in_fp32})
