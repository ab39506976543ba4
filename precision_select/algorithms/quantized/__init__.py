"""Products with quantized weights, and the plans that fill and read weights. Start with `fused.py`."""
