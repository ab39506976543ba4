"""A few well-known cards, to decide as if on one of them and to guess the rates of their kin."""

import functools
import re
from dataclasses import replace
from typing import NamedTuple

from ..errors import BadTypeError, BadValueError, must_be, one_of
from ..precisions import TRAITS, Precision
from .card_names import other_cards
from .gpu import Gpu, GpuClass, classify
from .rates import Rates


class _Model(NamedTuple):
    short_name: str
    name: str
    brand: int
    capability: tuple[int, int]
    rates: Rates


# Only ratios matter. The H100's rates are our measurements. Of the others, these are published measurements:
#   RTX 3090: FP32, BF16    RTX 4090: all    RTX 5090: FP32, TF32, BF16    RTX PRO 6000: FP32, BF16
#   DGX Spark: BF16, FP64, INT8, memory
# The rest are estimates from published peaks, cut to the shares that those cards reach: from Ampere on 65% in FP32
# (the A100 aside), 80% in INT8 and a GeForce's FP16 accumulation, 90% in memory, and for the B200 and B300 74%.
# Where a card has several nearest kin here, the first stands for it.
_MODELS = (
    _Model("GTX 1660", "NVIDIA GeForce GTX 1660", 5, (7, 5), Rates(1.5, 0, 1.5, 0, 5, 0.16, 192, int8=16)),
    _Model("RTX 2080 Ti", "NVIDIA GeForce RTX 2080 Ti", 5, (7, 5), Rates(108, 0, 54, 0, 13.4, 0.42, 616, int8=170)),
    _Model("RTX 3090", "NVIDIA GeForce RTX 3090", 5, (8, 6), Rates(122, 76, 76, 38, 24.5, 0.56, 842, int8=230)),
    _Model("RTX 3060", "NVIDIA GeForce RTX 3060", 5, (8, 6), Rates(41, 25.5, 25.5, 12.7, 8.3, 0.2, 324, int8=82)),
    _Model("RTX 4090", "NVIDIA GeForce RTX 4090", 5, (8, 9), Rates(264, 165, 165, 86, 54, 1.26, 917, int8=590)),
    _Model("RTX 4070 Ti", "NVIDIA GeForce RTX 4070 Ti", 5, (8, 9), Rates(128, 80, 80, 40, 26, 0.63, 454, int8=280)),
    _Model("RTX 5090", "NVIDIA GeForce RTX 5090", 5, (12, 0), Rates(368, 230, 230, 122, 67, 1.6, 1613, int8=670)),
    _Model("RTX 5080", "NVIDIA GeForce RTX 5080", 5, (12, 0), Rates(180, 113, 113, 56, 37, 0.84, 864, int8=360)),
    _Model("V100", "Tesla V100-SXM2-16GB", 2, (7, 0), Rates(125, 0, 125, 0, 15.7, 7.8, 900, int8=50)),
    _Model("T4", "Tesla T4", 14, (7, 5), Rates(65, 0, 65, 0, 8.1, 0.25, 320, int8=104)),
    _Model("TITAN RTX", "NVIDIA TITAN RTX", 6, (7, 5), Rates(130, 0, 130, 0, 16.3, 0.51, 672, int8=210)),
    _Model("A100", "NVIDIA A100-SXM4-80GB", 14, (8, 0), Rates(312, 312, 312, 156, 19.5, 19.5, 1835, int8=500)),
    _Model("RTX A6000", "NVIDIA RTX A6000", 13, (8, 6), Rates(155, 155, 155, 77, 25, 0.6, 691, int8=250)),
    _Model("A10G", "NVIDIA A10G", 14, (8, 6), Rates(70, 70, 70, 35, 23, 0.5, 540, int8=112)),
    _Model("L40S", "NVIDIA L40S", 14, (8, 9), Rates(362, 362, 362, 183, 60, 1.4, 778, int8=590)),
    _Model("L4", "NVIDIA L4", 14, (8, 9), Rates(121, 121, 121, 60, 20, 0.47, 270, int8=195)),
    _Model("H100", "NVIDIA H100 80GB HBM3", 14, (9, 0), Rates(758, 730, 721, 387, 45, 55, 2916, int8=1400)),
    _Model("H200", "NVIDIA H200", 14, (9, 0), Rates(758, 730, 721, 387, 45, 55, 4320, int8=1400)),
    _Model("H20", "NVIDIA H20", 14, (9, 0), Rates(148, 148, 148, 74, 29, 1, 3600, int8=237)),
    _Model("B200", "NVIDIA B200", 14, (10, 0), Rates(1665, 1665, 1665, 830, 49, 37, 6930, int8=3330)),
    _Model("B300", "NVIDIA B300", 14, (10, 3), Rates(1665, 1665, 1665, 830, 49, 1.25, 6930, int8=120)),
    _Model(
        "RTX PRO 6000", "NVIDIA RTX PRO 6000 Blackwell", 13, (12, 0), Rates(414, 414, 414, 207, 77, 2, 1613, int8=800)
    ),
    _Model("DGX Spark", "NVIDIA GB10", 13, (12, 1), Rates(85, 85, 85, 42, 20, 0.41, 232, int8=110)),
)

# The H100's rate in FP8 is measured too. For the other cards that have it, the published peak is twice BF16's.
_FP8_ON_H100 = 1240


def _with_fp8(model: _Model) -> Rates:
    rate = _FP8_ON_H100 if model.short_name in ("H100", "H200") else 2 * model.rates.bf16_f32
    return replace(model.rates, f8_f32=rate if model.capability >= TRAITS[Precision.F8_F32].min_capability else 0)


CATALOGUE = {model.short_name: classify(model.name, model.brand, model.capability) for model in _MODELS}
_RATES = {CATALOGUE[model.short_name]: _with_fp8(model) for model in _MODELS}
CLASS_MODELS = {GpuClass.GEFORCE: "RTX 4090", GpuClass.PROFESSIONAL: "H100", GpuClass.SPARK: "DGX Spark"}


def _spelling(name: str) -> str:
    name = re.sub(r"mobile|notebook", "laptop", name.lower())
    filler = r"nvidia|geforce(?=.*\d)|tesla|quadro|[rg]tx(?=.*\d)|\b(gpu|generation|edition|with|design)\b"
    return re.sub(rf"{filler}|[\s_'\"()-]", "", name)


@functools.cache
def _by_spelling() -> dict[str, Gpu]:
    others = [classify(*card) for card in other_cards()]
    return {
        **{_spelling(re.sub(r"-PCIE.*| \d+GB", "", gpu.name)): gpu for gpu in others},  # as people shorten them
        **{_spelling(gpu.name): gpu for gpu in others},
        **{_spelling(name): gpu for model, gpu in CATALOGUE.items() for name in (model, gpu.name)},
        **{gpu_class.value: CATALOGUE[model] for gpu_class, model in CLASS_MODELS.items()},
        GpuClass.UNKNOWN.value: classify("Unknown GPU", compute_capability=(9, 0)),
    }


def parse_gpu(value: object, argument: str) -> Gpu:
    """A `Gpu`, a class or a card's name."""
    if isinstance(value, Gpu):
        return value
    accepted = f"a class ({one_of(GpuClass)}), a card (any GeForce RTX, or one such as {one_of(CATALOGUE)}) or a Gpu"
    if not isinstance(value, str):
        raise BadTypeError(must_be(argument, accepted, value))
    if (gpu := _by_spelling().get(_spelling(value))) is None:
        raise BadValueError(must_be(argument, accepted, value))
    return gpu


def _nearest(gpu: Gpu) -> Gpu:
    """The catalogue's card that is most like this one."""
    (major, minor), words = gpu.compute_capability, f" {gpu.name} ".replace("-", " ")

    def distance(known: Gpu) -> tuple[object, ...]:
        return (
            (known.compute_capability >= (8, 0)) != (major >= 8),
            known.tensor_cores != gpu.tensor_cores,
            (known.gpu_class is GpuClass.GEFORCE) != (gpu.gpu_class == GpuClass.GEFORCE),
            abs(known.compute_capability[0] - major),
            abs(known.compute_capability[1] - minor),
            known.name != gpu.name,
            f" {known.name} " not in words,  # as in "NVIDIA H20-3e"
        )

    return min(_RATES, key=distance)


def nearest_model(gpu: Gpu) -> str:
    """The name of the card whose rates `typical_rates` gives."""
    nearest = _nearest(gpu)
    return next((model for model, known in CATALOGUE.items() if known == nearest), nearest.name)


def typical_rates(gpu: Gpu) -> Rates:
    return _RATES[_nearest(gpu)]
