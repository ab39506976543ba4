"""Reading NVML. Any single query can fail (MIG, WSL2, Jetson, containers), and not always with NVMLError."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NvmlCard:
    name: str | None = None
    brand: int | None = None
    compute_capability: tuple[int, int] | None = None
    bus_id: str | None = None


@dataclass(frozen=True)
class NvmlReading:
    cards: tuple[NvmlCard, ...] = ()
    driver_version: str | None = None
    cuda_version: int | None = None  # the newest that the driver runs, as 13000 for 13.0
    failure: str | None = None


def read_nvml(cuda_bus_ids: Sequence[str] = ()) -> NvmlReading:
    """Every card that NVML lists, and those that it finds only by one of these PCI bus ids."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:
        return NvmlReading(failure=str(error) or type(error).__name__)

    def ask(query: str, *arguments: object) -> Any:
        with contextlib.suppress(Exception):
            return _as_text(getattr(pynvml, query)(*arguments))
        return None

    try:
        handles = [ask("nvmlDeviceGetHandleByIndex", index) for index in range(ask("nvmlDeviceGetCount") or 0)]
        cards = [_read_card(ask, handle) for handle in handles if handle is not None]
        for bus_id in cuda_bus_ids:
            if card_at(cards, bus_id) is None:
                handle = ask("nvmlDeviceGetHandleByPciBusId", bus_id)
                cards += [] if handle is None else [_read_card(ask, handle, bus_id)]
        return NvmlReading(tuple(cards), ask("nvmlSystemGetDriverVersion"), ask("nvmlSystemGetCudaDriverVersion"))
    finally:
        ask("nvmlShutdown")


def card_at(cards: Sequence[NvmlCard], bus_id: str) -> NvmlCard | None:
    return next((card for card in cards if card.bus_id and _address(card.bus_id) == _address(bus_id)), None)


def _read_card(ask: Callable[..., Any], handle: object, bus_id: str | None = None) -> NvmlCard:
    capability = ask("nvmlDeviceGetCudaComputeCapability", handle)
    return NvmlCard(
        ask("nvmlDeviceGetName", handle),
        ask("nvmlDeviceGetBrand", handle),
        capability and tuple(capability),
        bus_id or _as_text(getattr(ask("nvmlDeviceGetPciInfo", handle), "busId", None)),
    )


def _address(bus_id: str) -> str:
    # NVML writes the domain with eight digits and CUDA with four.
    return bus_id.strip("\0").lower().lstrip("0")


def _as_text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
