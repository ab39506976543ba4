"""A call's keywords and the settings in force, checked and resolved for its op."""

import functools
import importlib.util
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...caches import KIB, Cache, cached
from ...dtypes import DType, parse_dtype
from ...errors import BadTypeError, BadValueError, must_be
from ...hardware.catalogue import parse_gpu
from ...hardware.gpu import Gpu
from ...policies.decisions import Decision
from ...policies.op_names import Site, is_gradient_or_attention, spelling_for
from ...policies.overrides import ACCURATE, AUTO, FASTEST, Override, Rule
from ...policies.request import Baseline, Demands
from ...policies.requirements import built_in_floor, parse_requirement, parse_tolerance, strongest
from ...precisions import Precision, parse_precision
from ...text import tell
from .sites import calling_site
from .snapshots import Snapshot, parse_settings


class Keywords(NamedTuple):
    """What `matmul`, `gemm`, `linear`, `select` and `prepare` share, not yet checked."""

    op: Any = None
    require: Any = None
    tolerance: Any = None
    precision: Any = None
    gpu: Any = None
    out_dtype: Any = None
    check: Any = True
    # Only a block gives these.
    baseline: Baseline | None = None
    is_layer: bool = False  # an operand is a weight
    has_free_cast: bool = False  # see `Problem`
    is_estimated: bool = False  # nothing is timed for it, as the library would run it whatever we found
    component: str | None = None  # of a pipeline. The op starts with its name.
    within: str | None = None  # the path of the layer that a shared graph was traced for


@dataclass(frozen=True, eq=False, kw_only=True)
class Options(Demands):
    """What a call's keywords and the settings come to for its op.

    The op's name is not kept. So ops that fall under the same rules get the very same object, and share their routes.
    """

    may_centre: bool
    has_free_cast: bool
    is_estimated: bool
    out_dtype: DType | None
    # What the code asks for applies everywhere; what the environment asks for, only to a GPU.
    code_rule: Rule | None
    code_gpu: Gpu | None
    env_rule: Rule | None
    env_gpu: Gpu | None
    # The same two without any rule for FP8.
    finer_code_rule: Rule | None
    finer_env_rule: Rule | None
    backend: str
    needs_site: bool  # the product has no name, and a pattern may name its site
    prints: bool
    cache_folder: str | None

    @property
    def rule(self) -> Rule | None:
        """The one that applies on a GPU."""
        return self.code_rule or self.env_rule


_distinct_options = Cache(KIB)


@cached(KIB // 2)
def resolve(saved: Snapshot, keywords: Keywords) -> Options:
    """A keyword that cannot be hashed raises a bare TypeError, which `reject_unhashable` can explain."""
    settings = parse_settings(saved)
    if not isinstance(keywords.op, str | Site | None):
        raise BadTypeError(must_be("op", "a name, such as 'model.layers.3.mlp.gate'", keywords.op))
    if not isinstance(keywords.check, bool | np.bool_):
        raise BadTypeError(must_be("check", "True or False", keywords.check))
    overrides = (*settings.context, settings.env)
    code_rule = next(filter(None, (override.rule_for(keywords.op) for override in settings.context)), None)
    env_rule = settings.env.rule_for(keywords.op)
    rule = code_rule or env_rule
    if is_fastest(keywords.precision) and keywords.tolerance is None and not (rule and rule.tolerance is not None):
        raise BadValueError('precision="fastest" needs a tolerance, such as tolerance=1e-3')
    if isinstance(keywords.op, Site):
        for pattern in (pattern for override in overrides for pattern in _patterns_of_modules(override)):
            if spelling := spelling_for(pattern, keywords.op):
                _suggest(pattern, spelling)
    built_in = built_in_floor(keywords.op, keywords.component)
    options = Options(
        precision=named_precision(keywords.precision),
        method=keywords.precision._method if isinstance(keywords.precision, Decision) else None,
        shown_as=keywords.precision.precision if isinstance(keywords.precision, Decision) else None,
        accurate=_word(keywords.precision) == ACCURATE,
        baseline=keywords.baseline,
        may_centre=not (keywords.is_layer or is_gradient_or_attention(keywords.op)),
        has_free_cast=keywords.has_free_cast,
        is_estimated=keywords.is_estimated,
        require=None if keywords.require is None else parse_requirement(keywords.require),
        built_in=built_in,
        tolerance=None if keywords.tolerance is None else parse_tolerance(keywords.tolerance),
        imposed=strongest(*(override.floor for override in overrides)),
        fastest=is_fastest(keywords.precision),
        check=bool(keywords.check),
        needs_site=keywords.op is None and any(x.names_sites or _patterns_of_modules(x) for x in overrides),
        out_dtype=None if keywords.out_dtype is None else parse_dtype(keywords.out_dtype, "out_dtype"),
        code_rule=code_rule,
        code_gpu=settings.context_gpu if keywords.gpu is None else parse_gpu(keywords.gpu, "gpu"),
        env_rule=env_rule,
        env_gpu=settings.env_gpu,
        finer_code_rule=next(filter(None, (x.without_coarse.rule_for(keywords.op) for x in settings.context)), None),
        finer_env_rule=settings.env.without_coarse.rule_for(keywords.op),
        skips_coarse=built_in is not None or is_gradient_or_attention(keywords.op),
        backend=settings.backend,
        prints=settings.print_decisions,
        cache_folder=settings.cache_folder,
    )
    if (earlier := _distinct_options[fields := tuple(vars(options).values())]) is None:
        earlier = _distinct_options[fields] = options
    return earlier


@cached()
def _patterns_of_modules(override: Override) -> list[str]:
    """Those without a colon that start with the name of a module, so that the user may have meant its sites."""
    starts = {pattern: pattern.partition(".")[0] for pattern in override.plain_patterns}
    modules = {
        x for x in set(starts.values()) if x in sys.modules or (x.isidentifier() and importlib.util.find_spec(x))
    }
    return [pattern for pattern, start in starts.items() if start in modules]


@functools.cache
def _suggest(pattern: str, spelling: str) -> None:
    tell(f"the pattern {pattern} has no colon, so it matches no site; for that module's products, write {spelling}")


def checked_options(saved: Snapshot, keywords: Keywords) -> Options:
    return sited_options(saved, keywords)[0]


def sited_options(saved: Snapshot, keywords: Keywords) -> tuple[Options, Keywords]:
    """The options, and the keywords with the call's site as the op where a pattern may name it."""
    reject_unhashable(keywords)
    options = resolve(saved, keywords)
    if options.needs_site:
        keywords = with_site(keywords)
        options = resolve(saved, keywords)
    return options, keywords


def with_site(keywords: Keywords) -> Keywords:
    """The keywords, with the call's site as the op if they name none."""
    return keywords if keywords.op is not None else keywords._replace(op=calling_site())


def reject_unhashable(keywords: Keywords) -> None:
    for name, value in zip(Keywords._fields, keywords, strict=True):
        try:
            hash(value)
        except TypeError:
            raise BadTypeError(must_be(name, "a single value", value)) from None


def _word(value: Any) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def is_fastest(value: Any) -> bool:
    return _word(value) == FASTEST


def is_accurate(value: Any) -> bool:
    """By name, or as a decision with a certificate."""
    return _word(value) == ACCURATE or (isinstance(value, Decision) and value._method.certified)


def named_precision(value: Any) -> Precision | None:
    if value is None or _word(value) in (ACCURATE, AUTO, FASTEST):
        return None
    return (
        value._method.precision
        if isinstance(value, Decision)
        else parse_precision(value, "precision", (ACCURATE, AUTO, FASTEST, "a Decision"))
    )
