"""What a block says of products, as attributes which the compiler reads again before each run.

They are the block's `terms`, and the `layer` of the named model that is running. Layers whose products fall under the
same rules have the same text there, and so share a graph. See torch/compiled_settings.py.
"""

import functools
import json
from typing import Any

import torch

from ...arrays.torch_internals import accumulates_in_fp16
from ...caches import KIB, Cache
from ...policies.op_names import gradient_of
from ...runtime.saved_contexts import counts_as_recorded
from ...runtime.settings.options import Keywords, resolve
from ...runtime.settings.snapshots import Snapshot, snapshot
from ..active_blocks import ActiveBlock, current_block
from .attention import attention_op
from .fp32_requests import devices_in_fp32
from .origins import running_in

_layers = Cache(KIB // 2)


def __getattr__(name: str) -> str:
    if name not in ("terms", "layer"):
        raise AttributeError(name)
    if (block := current_block()) is None:
        return _text_of("", False, False, False, (), False, False) if name == "terms" else ""
    if name == "terms":
        terms, flags = block.terms, (devices_in_fp32(block), accumulates_in_fp16(), counts_as_recorded())
        return _text_of(block.naming, terms.fast, terms.finds_modules, terms.only_watches, *flags)
    if (module := running_in(block)) is None:
        return ""
    if torch.is_grad_enabled() and counts_as_recorded():  # a backward pass could not tell whose gradient it records
        return f"at {block.origins[id(module)].op}"
    if (text := _layers[key := (block.naming, id(module), snapshot())]) is None:
        text = _layers[key] = _rules_within(module, block, key[-1])
    return text


@functools.lru_cache(maxsize=64)
def _text_of(*values: Any) -> str:
    names = "naming", "fast", "finds_modules", "only_watches", "in_fp32", "accumulates_in_fp16", "is_recorded"
    return json.dumps(dict(zip(names, values, strict=True)))


def _rules_within(layer: Any, block: ActiveBlock, settings: Snapshot) -> str:
    found: list[Any] = [type(layer)]
    for path, module in layer.named_modules(remove_duplicate=False):
        if (origin := block.origins.get(id(module))) is None:
            continue
        attention = attention_op(origin.op)
        found += path, origin.in_attention, origin.op is None
        for op in (origin.op, gradient_of(origin.op), attention, gradient_of(attention)):
            options = resolve(settings, Keywords(op, component=origin.component))
            rules = options.code_rule, options.env_rule, options.finer_code_rule, options.finer_env_rule
            found += [rule and (rule.value, rule.forced) for rule in rules]
            found += options.built_in, options.may_centre
    return str(hash(tuple(found)))
