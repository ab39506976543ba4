"""What runs a product whose precision is chosen: our own kernels, cuBLASLt, cuBLAS, or the host."""
