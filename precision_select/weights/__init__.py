"""Prepared and quantized weights."""
