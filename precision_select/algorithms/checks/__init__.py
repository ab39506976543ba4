"""Measuring a result's error with random vectors. Start with `planner.py`, and then `verdicts.py`."""
