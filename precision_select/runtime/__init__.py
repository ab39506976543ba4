"""One call: describe its arrays, validate them, decide, run, and check.

Start with `lookup.py`, which finds a call's `Route`, and then `routes.py`. `route_building.py` makes a route the first
time, for the host or a GPU. The folder einsum turns an einsum into such calls.
"""
