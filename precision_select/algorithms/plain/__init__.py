"""GEMMs on rounded inputs with FP32 or FP64 sums. The other GEMM algorithms build on it. Start with `method.py`."""
