"""Float32 on tensor cores, from parts of each value. Start with `method.py`."""
