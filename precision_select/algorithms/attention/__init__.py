"""Float32 attention from two FP16 parts, with short sums. Start with `planner.py`."""
