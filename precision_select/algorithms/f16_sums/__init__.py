"""FP16 inputs with FP16 sums. Start with `method.py`."""
