"""What the tests of both certificates share: those of residues, and of short sums."""

import precision_select as ps
from precision_select.runtime.device_routes import DeviceRoute


def started_plans(monkeypatch, describe):
    """A list that gets `describe(decision)` for each plan that is started."""
    found, enqueue = [], DeviceRoute._enqueue

    def noting(route, *arguments):
        found.append(describe(route.decision))
        return enqueue(route, *arguments)

    monkeypatch.setattr(DeviceRoute, "_enqueue", noting)
    return found


def multiply_by_graph(a, b, out, precision, warm_up):
    """It multiplies once in `warm_up`, and captures a product in `precision`. Only the replay is left in `out`."""
    import cupy

    with cupy.cuda.Stream() as stream:
        ps.matmul(a, b, out=out, precision=warm_up)
        stream.begin_capture()
        ps.matmul(a, b, out=out, precision=precision)
        graph = stream.end_capture()
        out[...] = 0
        graph.launch()
        stream.synchronize()
