"""Float32 attention: at FP32's accuracy on our kernels (`accurate.py`), or in BF16 on PyTorch's (`lowered.py`)."""
