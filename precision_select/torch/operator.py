"""`torch.ops.precision_select.product`: the product as PyTorch's tracers, transforms and modes see it."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, register_flop_formula

from ..arrays import torch_internals as internals
from ..arrays.base import parse_signature
from ..arrays.torch_tensors import torch_dtype
from ..errors import MismatchError, must_be
from ..runtime.lookup import look_up, outline, parse_factor, route_by_outline
from ..runtime.operands import Operands
from ..runtime.recording.recorders import is_recorded
from ..runtime.settings.options import resolve
from ..runtime.validation import Signatures, validate
from .batching import batched
from .bf16_copies import bf16_gradient, copies_to_save, reads_bf16
from .calls import Call, read, result_shape, text_of
from .fallback import run_or_fall_back
from .gradients import Forward, differentiable, requires_grad
from .module_stack import renamed
from .recomputation import notice_checkpoints
from .selective import shown_as_pytorchs

# `torch.library.custom_op` has no place for a forward-mode rule, and would drop tangents without a word.
_library = torch.library.Library("precision_select", "DEF")
_library.define(
    "product(Tensor? a, Tensor? b, Tensor? c, Tensor? bias, Scalar alpha, Scalar beta, str call) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
PRODUCT = torch.ops.precision_select.product.default


def through_operator(a: Any, b: Any, c: Any, bias: Any, call: Call) -> Any:
    return PRODUCT(*_arguments(a, b, c, bias, call))


def _arguments(a: Any, b: Any, c: Any, bias: Any, call: Call) -> tuple[Any, ...]:
    tensors = (x if torch.is_tensor(x) else None for x in (a, b))
    return *tensors, c, bias, call.alpha, call.beta, text_of(call, a, b)


def _multiply(a: Any, b: Any, call: Call) -> Any:
    return through_operator(a, b, None, None, call)


def _run(a: Any, b: Any, c: Any, bias: Any, alpha: complex, beta: complex, text: str) -> Any:
    notice_checkpoints()  # compiled code that is recomputed must find the settings that it was compiled for
    a, b, call = read(text, a, b, alpha, beta)
    operands = Operands(a, b, c, bias, None, parse_factor(alpha, "alpha"), parse_factor(beta, "beta"), call.linear)
    route, addresses, keywords = look_up(operands, call.keywords, call.settings)
    op = renamed(keywords.op, keywords.within) if is_recorded() else keywords.op
    return run_or_fall_back(route, operands, addresses, op)


def result_dtype(a: Any, b: Any, c: Any, bias: Any, call: Call) -> Any:
    """It also validates the call, without making a trace depend on its sizes."""
    named = {"a": a, "b": b, "c": c, "bias": bias}
    signatures: Any = [x if x is None else parse_signature(outline(x, name)) for name, x in named.items()]
    given = Signatures(*signatures)._replace(linear=call.linear)
    return torch_dtype(validate(given, resolve(call.settings, call.keywords).out_dtype).problem.out_dtype)


def _shape_rule(a: Any, b: Any, c: Any, bias: Any, alpha: complex, beta: complex, text: str) -> Any:
    a, b, call = read(text, a, b, alpha, beta)
    dtype, shape = result_dtype(a, b, c, bias, call), result_shape(a, b, call.linear)
    tensors = list(filter(torch.is_tensor, (a, b, c, bias)))
    if len({tensor.is_meta for tensor in tensors}) > 1:
        raise MismatchError(must_be("the tensors", "all on the meta device or none", [str(x.device) for x in tensors]))
    return tensors[0].new_empty(shape, dtype=dtype)


def _gradient_rule(keys: Any, *arguments: Any) -> Any:
    a, b, c, bias, alpha, beta, text = arguments
    records, has_tangents = torch.is_grad_enabled(), internals.carries_tangents()

    def compute() -> Any:
        # An autograd function switches gradients and tangents off, but an outer transform needs them.
        with torch.set_grad_enabled(records), internals.tangents_enabled(True):
            return _below_autograd(keys, arguments)

    if not (has_tangents or (records and requires_grad(a, b, c, bias))):
        return _below_autograd(keys, arguments)
    a, b, call = read(text, a, b, alpha, beta)
    copies = None
    if not (has_tangents or internals.is_transformed() or internals.may_be_differentiated_later()):
        route = route_by_outline(Operands(a, b, c, bias, None, alpha, beta, call.linear), call.keywords, call.settings)
        if bf16_gradient(a, b, call, route):
            copies = copies_to_save(a, b, call)
            if reads_bf16(route):
                left, right = (x if copy is None else copy for x, copy in zip((a, b), copies, strict=True))
                arguments = _arguments(left, right, c, bias, call.with_result(route.decision.out_dtype))
    with internals.single_level_functions():
        return differentiable(a, b, c, bias, Forward(call, compute, _multiply, copies))


def _below_autograd(keys: Any, arguments: tuple[Any, ...]) -> Any:
    if not internals.is_selectively_checkpointed() or internals.is_transformed():
        return internals.run_below_autograd(PRODUCT, keys, arguments)
    a, b, c, bias, alpha, beta, text = arguments
    a, b, call = read(text, a, b, alpha, beta)
    with internals.below_autograd():
        return shown_as_pytorchs(call.operands(a, b, c, bias), lambda: PRODUCT(*arguments))


def _batching_rule(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
    a, b, c, bias, alpha, beta, text = arguments
    a, b, call = read(text, a, b, alpha, beta)
    operands, axes = (a, b, c, bias), axes[:4]
    samples = (x if axis is None else _one_of(x, axis) for x, axis in zip(operands, axes, strict=True))
    return batched(operands, axes, call, result_dtype(*samples, call), _multiply), 0  # type: ignore[call-arg]


def _one_of(tensor: Any, axis: int) -> Any:
    """An empty stand-in for one member of the batch."""
    return tensor.new_empty(()).expand((*tensor.shape[:axis], *tensor.shape[axis + 1 :]))


def _arithmetic(a: Any, b: Any, c: Any, bias: Any, alpha: Any, beta: Any, text: str, out_shape: Any) -> int:
    k = a[-1] if a is not None else read(text, a, b, alpha, beta)[0].shape[-1]
    return 2 * math.prod(out_shape) * k


_library.impl("product", _run, "CompositeExplicitAutograd")
_library.impl("product", _gradient_rule, "Autograd", with_keyset=True)
torch.library.register_fake(PRODUCT, _shape_rule, lib=_library)
torch.library.register_vmap(PRODUCT, _batching_rule, lib=_library)
register_flop_formula(PRODUCT.overloadpacket)(_arithmetic)
# A counter copies the formulas when it is made, and the first product may be the one that it counts.
for _mode in internals.dispatch_modes():
    getattr(getattr(_mode, "counter", None), "flop_registry", {}).setdefault(
        PRODUCT.overloadpacket, flop_registry[PRODUCT.overloadpacket]
    )
