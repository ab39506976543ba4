"""Float64 on INT8 tensor cores. Start with `method.py`, and then `moduli.py`."""
