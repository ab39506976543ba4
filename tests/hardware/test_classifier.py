import csv
import dataclasses
import pickle

import pytest

import precision_select as ps
from precision_select.hardware.catalogue import nearest_model, parse_gpu, typical_rates

from ..emulator import modules
from ..support import ROOT

with open(ROOT / "tests/data/gpus.csv", newline="") as file:
    CARDS = list(csv.DictReader(file))

# In CUDA's order. Only its brand can classify the first.
MACHINE = [
    ("Graphics Device", 5, (12, 0), "0000:c1:00.0"),
    ("NVIDIA RTX A5000", 13, (8, 6), "0000:01:00.0"),
    ("NVIDIA GeForce RTX 3090", 5, (8, 6), "0001:01:00.0"),
]
CLASSES = ["geforce", "professional", "geforce"]


def classify(card, brand):
    return ps.classify(card["name"], brand, compute_capability=tuple(map(int, card["compute_capability"].split("."))))


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card["name"])
def test_real_cards(card):
    gpu = classify(card, int(card["brand"]))
    assert (gpu.gpu_class, gpu.tensor_cores) == (card["class"], card["tensor_cores"] == "yes")
    by_name = "unknown" if card["name"] == "Graphics Device" else card["class"]
    assert [classify(card, brand).gpu_class for brand in (None, 0, 99)] == [by_name] * 3


@pytest.mark.parametrize(
    ("name", "brand", "capability", "gpu_class", "tensor_cores"),
    [
        ("NVIDIA GeForce Something", 5, (12, 1), "spark", True),
        ("NVIDIA GeForce RTX 4090", 14, (8, 9), "professional", True),
        ("Anything", 15, (8, 9), "geforce", True),
        ("Orin", None, (8, 7), "unknown", True),
        ("NVIDIA T1000 8GB", 13, (7, 5), "professional", False),
        ("Quadro T2000 with Max-Q Design", None, (7, 5), "professional", False),
        ("NVIDIA GeForce MX450", None, (7, 5), "geforce", False),
        ("NVIDIA CMP 30HX", 14, (7, 5), "professional", False),
        ("Quadro RTX 4000", None, (7, 5), "professional", True),
    ],
)
def test_rules(name, brand, capability, gpu_class, tensor_cores):
    gpu = ps.classify(name, brand=brand, compute_capability=capability)
    assert (gpu.gpu_class, gpu.tensor_cores) == (gpu_class, tensor_cores)
    assert pickle.loads(pickle.dumps(gpu)) == gpu


@pytest.mark.parametrize("change", [{"name": None}, {"brand": "GeForce"}, {"compute_capability": 8.9}])
def test_bad_arguments(change):
    with pytest.raises(TypeError, match=f"^{next(iter(change))} must be"):
        ps.classify(**{"name": "T4", "brand": 14, "compute_capability": (7, 5), **change})


def classes():
    return [gpu.gpu_class for gpu in ps.detect()]


@pytest.mark.parametrize("failing", [None, *vars(modules.nvml_module())])
def test_any_one_query_may_fail_while_nvml_orders_devices_differently(fake_modules, failing):
    nvml = modules.nvml_module([("Tesla T4", 14, (7, 5), "0000:02:00.0"), *reversed(MACHINE)])
    if failing:
        setattr(nvml, failing, lambda *_: b"\xff".decode())
    fake_modules({**modules.cupy_modules(MACHINE), "pynvml": nvml})
    has_brand = failing not in ("nvmlInit", "nvmlDeviceGetBrand")
    assert classes() == (CLASSES if has_brand else ["unknown", *CLASSES[1:]])


def test_without_nvml(fake_modules):
    fake_modules({**modules.cupy_modules(MACHINE[1:]), "pynvml": None})
    assert classes() == CLASSES[1:]


def test_without_cupy(fake_modules):
    fake_modules({"cupy": None, "pynvml": modules.nvml_module(MACHINE)})
    assert classes() == CLASSES


def test_devices_that_cuda_hides_are_not_listed(fake_modules):
    fake_modules({**modules.cupy_modules([]), "pynvml": modules.nvml_module(MACHINE)})
    assert classes() == []


def test_without_anything(no_gpu):
    assert ps.detect() == []


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card["name"])
def test_every_real_card_can_be_named(card):
    named, real = parse_gpu(card["name"], "gpu"), classify(card, int(card["brand"]))
    assert dataclasses.replace(named, name=real.name) == real and nearest_model(named) == nearest_model(real)


@pytest.mark.parametrize(
    ("typed", "capability", "model"),
    [
        ("RTX 5070 Laptop", (12, 0), "RTX 5090"),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", (12, 0), "RTX 5090"),
        ("RTX 4060", (8, 9), "RTX 4090"),
        ("rtx4070ti super", (8, 9), "RTX 4070 Ti"),
        ("4050", (8, 9), "RTX 4090"),
        ("RTX 3060 Mobile", (8, 6), "RTX 3060"),
        ("RTX 2050", (8, 6), "RTX 3090"),
        ("RTX 2070 Max-Q", (7, 5), "RTX 2080 Ti"),
        ("RTX 6000 Ada", (8, 9), "L40S"),
        ("P100", (6, 0), "GTX 1660"),
        ("GH200", (9, 0), "H100"),
        ("GB300", (10, 3), "B300"),
    ],
)
def test_cards_as_people_type_them(typed, capability, model):
    gpu = parse_gpu(typed, "gpu")
    assert (gpu.compute_capability, nearest_model(gpu)) == (capability, model)


def test_data_centre_cards_with_slow_fp64():
    names = "NVIDIA H20", "NVIDIA H20-3e", "NVIDIA H200 NVL", "NVIDIA H800"
    assert [typical_rates(ps.classify(name, 14, (9, 0))).has_slow_fp64 for name in names] == [True, True, False, False]
    assert typical_rates(ps.classify("NVIDIA B300 SXM6 AC", 14, (10, 3))).has_slow_fp64
