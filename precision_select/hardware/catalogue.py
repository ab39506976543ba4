"""A few well-known cards, to decide as if on one of them and to guess the rates of their kin."""

import re
from typing import NamedTuple

from ..errors import BadTypeError, BadValueError, must_be, one_of
from .gpu import Gpu, GpuClass, classify
from .rates import Rates


class _Model(NamedTuple):
    short_name: str
    name: str
    brand: int
    capability: tuple[int, int]
    rates: Rates


# The H100's rates are measured. The others are rounded published peaks; only their ratios matter.
_MODELS = (
    _Model("GTX 1660", "NVIDIA GeForce GTX 1660", 5, (7, 5), Rates(1.5, 0, 1.5, 0, 5, 0.16, 192)),
    _Model("RTX 2080 Ti", "NVIDIA GeForce RTX 2080 Ti", 5, (7, 5), Rates(108, 0, 54, 0, 13.4, 0.42, 616)),
    _Model("RTX 3090", "NVIDIA GeForce RTX 3090", 5, (8, 6), Rates(142, 71, 71, 35.6, 35.6, 0.56, 936)),
    _Model("RTX 4090", "NVIDIA GeForce RTX 4090", 5, (8, 9), Rates(330, 165, 165, 82.6, 82.6, 1.3, 1008)),
    _Model("RTX 5090", "NVIDIA GeForce RTX 5090", 5, (12, 0), Rates(419, 210, 210, 105, 105, 1.6, 1792)),
    _Model("V100", "Tesla V100-SXM2-16GB", 2, (7, 0), Rates(125, 0, 125, 0, 15.7, 7.8, 900)),
    _Model("T4", "Tesla T4", 14, (7, 5), Rates(65, 0, 65, 0, 8.1, 0.25, 320)),
    _Model("TITAN RTX", "NVIDIA TITAN RTX", 6, (7, 5), Rates(130, 0, 130, 0, 16.3, 0.51, 672)),
    _Model("A100", "NVIDIA A100-SXM4-80GB", 14, (8, 0), Rates(312, 312, 312, 156, 19.5, 19.5, 2039)),
    _Model("RTX A6000", "NVIDIA RTX A6000", 13, (8, 6), Rates(155, 155, 155, 77, 38.7, 0.6, 768)),
    _Model("L40S", "NVIDIA L40S", 14, (8, 9), Rates(362, 362, 362, 183, 91.6, 1.4, 864)),
    _Model("H100", "NVIDIA H100 80GB HBM3", 14, (9, 0), Rates(758, 730, 721, 387, 45, 55, 2916)),
    _Model("RTX PRO 6000", "NVIDIA RTX PRO 6000 Blackwell", 13, (12, 0), Rates(504, 504, 504, 252, 126, 2, 1792)),
    _Model("DGX Spark", "NVIDIA GB10", 13, (12, 1), Rates(125, 125, 125, 62, 31, 0.5, 273)),
)

CATALOGUE = {model.short_name: classify(model.name, model.brand, model.capability) for model in _MODELS}
_RATES = {CATALOGUE[model.short_name]: model.rates for model in _MODELS}
CLASS_MODELS = {GpuClass.GEFORCE: "RTX 4090", GpuClass.PROFESSIONAL: "H100", GpuClass.SPARK: "DGX Spark"}


def _spelling(name: str) -> str:
    return re.sub(r"nvidia|geforce(?=.*\d)|tesla|[\s_'\"-]", "", name.lower())


_BY_SPELLING = {
    **{_spelling(name): gpu for model, gpu in CATALOGUE.items() for name in (model, gpu.name)},
    **{gpu_class.value: CATALOGUE[model] for gpu_class, model in CLASS_MODELS.items()},
    GpuClass.UNKNOWN.value: classify("Unknown GPU", compute_capability=(9, 0)),
}


def parse_gpu(value: object, argument: str) -> Gpu:
    """A `Gpu`, a class or a model from the catalogue."""
    if isinstance(value, Gpu):
        return value
    accepted = f"a class ({one_of(GpuClass)}), a model ({one_of(CATALOGUE)}) or a Gpu"
    if not isinstance(value, str):
        raise BadTypeError(must_be(argument, accepted, value))
    if (gpu := _BY_SPELLING.get(_spelling(value))) is None:
        raise BadValueError(must_be(argument, accepted, value))
    return gpu


def typical_rates(gpu: Gpu) -> Rates:
    """The rates of the catalogue's card that is most like this one."""
    major, minor = gpu.compute_capability

    def distance(known: Gpu) -> tuple[object, ...]:
        return (
            (known.compute_capability >= (8, 0)) != (major >= 8),
            known.tensor_cores != gpu.tensor_cores,
            (known.gpu_class is GpuClass.GEFORCE) != (gpu.gpu_class == GpuClass.GEFORCE),
            abs(known.compute_capability[0] - major),
            abs(known.compute_capability[1] - minor),
            known.name != gpu.name,
        )

    return _RATES[min(_RATES, key=distance)]
