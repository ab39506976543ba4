"""The cards that `gpu=` knows only by name. The catalogue's nearest card stands in for their rates."""

from collections.abc import Iterator

Card = tuple[str, int, tuple[int, int]]  # its name, NVML brand and compute capability

_GEFORCE_RTX = {
    (7, 5): "2060, 2060 SUPER, 2070, 2070 SUPER, 2080, 2080 SUPER",
    (8, 6): "3050, 3060 Ti, 3070, 3070 Ti, 3080, 3080 Ti, 3090 Ti",
    (8, 9): "4060, 4060 Ti, 4070, 4070 SUPER, 4070 Ti SUPER, 4080, 4080 SUPER, 4090 D",
    (12, 0): "5050, 5060, 5060 Ti, 5070, 5070 Ti, 5090 D",
}
_GEFORCE_RTX_LAPTOPS = {
    (7, 5): "2060, 2070, 2070 SUPER, 2080, 2080 SUPER",
    (8, 6): "2050, 3050, 3050 Ti, 3060, 3070, 3070 Ti, 3080, 3080 Ti",
    (8, 9): "4050, 4060, 4070, 4080, 4090",
    (12, 0): "5050, 5060, 5070, 5070 Ti, 5080, 5090",
}
# By brand and capability, as `nvidia-smi` names them.
_OTHERS = {
    (5, (2, 1)): "GeForce GT 540M",
    (5, (6, 1)): "GeForce GT 1030, GeForce GTX 1050, GeForce GTX 1050 Ti, GeForce GTX 1060 6GB, GeForce GTX 1070, "
    "GeForce GTX 1070 Ti, GeForce GTX 1080, GeForce GTX 1080 Ti, TITAN X (Pascal)",
    (5, (7, 5)): "Graphics Device, GeForce GTX 1650, GeForce GTX 1660 SUPER, GeForce GTX 1660 Ti, "
    "GeForce GTX 1660 Ti with Max-Q Design",
    (6, (7, 0)): "NVIDIA TITAN V",
    (1, (3, 0)): "Quadro K600, Quadro K2000M",
    (1, (5, 0)): "Quadro M1000M",
    (1, (6, 0)): "Quadro GP100",
    (1, (6, 1)): "Quadro P400, Quadro P2000, Quadro P5000",
    (13, (8, 6)): "NVIDIA RTX A2000 8GB Laptop GPU, NVIDIA RTX A4000, NVIDIA RTX A5000",
    (13, (8, 9)): "NVIDIA RTX 2000 Ada Generation, NVIDIA RTX 4000 Ada Generation, NVIDIA RTX 6000 Ada Generation",
    (13, (12, 0)): "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
    (2, (3, 5)): "Tesla K20c, Tesla K40m",
    (2, (3, 7)): "Tesla K80",
    (2, (6, 0)): "Tesla P100-PCIE-16GB",
    (2, (6, 1)): "Tesla P40",
    (2, (7, 0)): "Tesla V100-PCIE-32GB, Tesla V100S-PCIE-32GB",
    (14, (8, 6)): "NVIDIA A10, NVIDIA A40",
    (14, (8, 9)): "NVIDIA L20, NVIDIA L40",
    (14, (9, 0)): "NVIDIA H800, NVIDIA GH200 480GB",
    (14, (10, 3)): "NVIDIA GB300",
    (4, (3, 0)): "GRID K520",
    (9, (7, 0)): "GRID V100D-8C",
    (9, (8, 0)): "GRID A100-4C",
    (10, (8, 6)): "NVIDIA A10-12Q, NVIDIA RTXA6000-24Q",
}


def other_cards() -> Iterator[Card]:
    # Some were made only for laptops, so the laptops' models also go without that word.
    for table, suffix in ((_GEFORCE_RTX, ""), (_GEFORCE_RTX_LAPTOPS, ""), (_GEFORCE_RTX_LAPTOPS, " Laptop GPU")):
        for capability, models in table.items():
            yield from ((f"NVIDIA GeForce RTX {model}{suffix}", 5, capability) for model in models.split(", "))
    for model in _GEFORCE_RTX_LAPTOPS[7, 5].split(", "):
        yield f"NVIDIA GeForce RTX {model} with Max-Q Design", 5, (7, 5)
    for (brand, capability), names in _OTHERS.items():
        yield from ((name, brand, capability) for name in names.split(", "))
