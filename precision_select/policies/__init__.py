"""Which precision to use. Pure: no CuPy, no NVML, no arrays, no environment."""
