"""The host's part in a certificate: it waits for the doubted share of a result, and may give the plan up."""

import struct

from ..cuda.enqueue import Enqueue
from ..cuda.views import Addresses
from ..hardware.catalogue import typical_rates
from ..planning.plan import Gate
from .resources import DeviceResources

# Our kernel for doubted tiles keeps up with the library where the arithmetic is slow, and is far behind elsewhere.
_MOST_WHERE_SLOW, _MOST_OTHERWISE = 0.5, 0.005


class DoubtedError(Exception):
    """The library's own arithmetic would now be faster than going on."""


def bind_gate(gate: Gate, device: DeviceResources) -> Enqueue:
    most = _MOST_WHERE_SLOW if gate.is_double and typical_rates(device.gpu).has_slow_fp64 else _MOST_OTHERWISE

    def wait(addresses: Addresses, stream: int, alpha: complex, beta: complex) -> None:
        device.cuda.runtime.streamSynchronize(stream)
        if struct.unpack_from("f", device.pinned_buffer()[1])[0] > most:
            raise DoubtedError

    return wait
