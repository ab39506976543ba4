"""All of a product but its tensors, and the text in which a traced graph keeps it."""

import json
from typing import Any, NamedTuple

import torch

from ..algorithms.registry import stored_method
from ..caches import KIB, cached
from ..errors import BadValueError, UnavailableError
from ..hardware.gpu import Gpu, GpuClass, gpu_of
from ..policies.decisions import Decision, decision_for
from ..policies.op_names import Site, gradient_of
from ..policies.overrides import ACCURATE
from ..policies.request import Baseline
from ..precisions import Precision
from ..runtime.operands import Operands
from ..runtime.settings import snapshots
from ..runtime.settings.options import Keywords, is_accurate, is_fastest, named_precision, sited_options
from ..runtime.settings.snapshots import OverrideArguments, Snapshot
from ..weights.weight import Weight, by_handle

# Exported programs hold this text, so a change of its form needs a reader for the earlier one.
FORMAT = 1


class Call(NamedTuple):
    alpha: complex
    beta: complex
    linear: bool
    keywords: Keywords
    settings: Snapshot

    @classmethod
    def of(cls, operands: Operands, keywords: Keywords, settings: Snapshot) -> "Call":
        return cls(operands.alpha, operands.beta, operands.linear, keywords, settings)

    def operands(self, a: Any, b: Any, c: Any = None, bias: Any = None) -> Operands:
        return Operands(a, b, c, bias, None, self.alpha, 1.0 if c is None else self.beta, self.linear)

    def with_result(self, dtype: Any) -> "Call":
        return Call(self.alpha, self.beta, self.linear, self.keywords._replace(out_dtype=dtype), self.settings)

    def of_gradient(self) -> "Call":
        """A precision that the call names counts as an override, so that the gradient's floor can lift it."""
        return Call(self.alpha.conjugate(), 1.0, False, *_of_gradient(self.keywords, self.settings))


@cached()
def _of_gradient(forward: Keywords, settings: Snapshot) -> tuple[Keywords, Snapshot]:
    named: str | None
    named, fastest = named_precision(forward.precision), forward.precision if is_fastest(forward.precision) else None
    named = ACCURATE if is_accurate(forward.precision) else named
    keywords = forward._replace(op=gradient_of(forward.op), precision=fastest, out_dtype=None)
    return keywords, snapshots.with_rules(settings, named) if named else settings


def result_shape(a: Any, b: Any, is_linear: bool) -> tuple[Any, ...]:
    """Its sizes may be symbols."""
    columns = b.shape[:1] if is_linear else b.shape[-1:] if len(b.shape) > 1 else ()
    return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


def plain_card(gpu: Any) -> Any:
    if not isinstance(gpu, Gpu):
        return gpu.value if isinstance(gpu, GpuClass) else gpu
    return gpu.name, gpu.brand, tuple(gpu.compute_capability), plain_card(gpu.gpu_class), gpu.tensor_cores


def card_of(plain: Any) -> Any:
    return gpu_of(plain) if isinstance(plain, list | tuple) else plain


def plain_precision(precision: Any) -> Any:
    if isinstance(precision, Decision):
        return precision.precision.value, precision._method.stored_number, precision._method.certified
    return precision.value if isinstance(precision, Precision) else precision


def precision_of(plain: Any) -> Any:
    if not isinstance(plain, list | tuple):
        return plain
    return decision_for(stored_method(Precision(plain[0]), *plain[1:]))


def plain_settings(settings: Snapshot) -> dict[str, Any]:
    variables = snapshots.variables_in(snapshots.portable(settings))
    variables.pop("PRECISION_SELECT_CACHE", None)
    overrides = [(one.rules, plain_card(one.gpu), one.backend) for one in snapshots.overrides_in(settings)]
    return {"overrides": overrides, "variables": variables}


def settings_of(plain: dict[str, Any]) -> Snapshot:
    overrides = (OverrideArguments(rules, card_of(gpu), backend) for rules, gpu, backend in plain["overrides"])
    return snapshots.snapshot_of(overrides, plain["variables"])


def handle_of(operand: Any) -> str | None:
    return operand._handle if isinstance(operand, Weight) else None


def weight_of(handle: str) -> Weight:
    if (weight := by_handle.get(handle)) is None:
        raise UnavailableError(
            "this graph was traced with a Weight that no longer exists; a graph does not hold its weights, "
            "so keep them alive, and trace again in each process"
        )
    return weight


def text_of(call: Call, a: Any, b: Any) -> str:
    options, keywords = sited_options(call.settings, call.keywords)
    op = keywords.op
    fields = {
        "format": FORMAT,
        "linear": call.linear,
        **({"site": op.name, "caller": op.caller, "path": op.path} if isinstance(op, Site) else {"op": op and str(op)}),
        "require": keywords.require,
        "tolerance": options.tolerance,
        "precision": plain_precision(keywords.precision),
        "gpu": plain_card(keywords.gpu),
        "out_dtype": None if options.out_dtype is None else options.out_dtype.name,
        "check": options.check,
        "baseline": keywords.baseline and keywords.baseline.value,
        "is_layer": keywords.is_layer or None,
        "has_free_cast": keywords.has_free_cast or None,
        "component": keywords.component,
        "within": keywords.within,
        "a": handle_of(a),
        "b": handle_of(b),
        **plain_settings(call.settings),
    }
    return json.dumps({key: value for key, value in fields.items() if value is not None}, separators=(",", ":"))


def read(text: str, a: Any, b: Any, alpha: complex, beta: complex) -> tuple[Any, Any, Call]:
    """`a` and `b`, or the weights that the text names in their place, and the call."""
    of_a, of_b, call = _parsed(text)
    call = Call(alpha, beta, call.linear, call.keywords, snapshots.on_worker(call.settings))
    return weight_of(of_a) if of_a else a, weight_of(of_b) if of_b else b, call


@cached(2 * KIB)
def _parsed(text: str) -> tuple[str | None, str | None, Call]:
    fields = json.loads(text)
    if fields["format"] != FORMAT:
        raise BadValueError(
            f"this graph holds products in format {fields['format']}; it needs a newer precision_select"
        )
    get = fields.get
    op = Site(fields["site"], get("caller"), get("path")) if "site" in fields else get("op")
    precision, gpu = precision_of(get("precision")), card_of(get("gpu"))
    keywords = Keywords(op, get("require"), get("tolerance"), precision, gpu, get("out_dtype"), fields["check"])
    if "baseline" in fields:
        of_block = {name: get(name) for name in ("is_layer", "has_free_cast", "component", "within") if name in fields}
        keywords = keywords._replace(baseline=Baseline(fields["baseline"]), **of_block)
    return get("a"), get("b"), Call(1.0, 1.0, fields["linear"], keywords, settings_of(fields))
