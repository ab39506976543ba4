"""Our kernels: their source, how each is launched, and their compilation. Only the last needs CuPy."""
