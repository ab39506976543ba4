"""Ask `select` for the precision, and make the product yourself, here with PyTorch."""

import torch

import precision_select as ps

a, b = 100 * torch.rand(256, 4096), 100 * torch.rand(4096, 256)
specs = ps.Spec((8192, 4096), "f32"), ps.Spec((4096, 8192), "f32")

decision = ps.select(*specs, gpu="RTX 4090")
print(decision.reason)
if decision.needs_guard:
    # Our own GEMM has no guard, and these sums would overflow FP16.
    decision = ps.select(*specs, gpu="RTX 4090", require="f32_accumulate")
    print(decision.reason)
# FP16 inputs, which cards before capability 8.0 get, would still need scaling.
dtype = torch.float32 if decision.needs_guard else getattr(torch, decision.precision.input_dtype.name)
print("finite:", bool(torch.mm(a.to(dtype), b.to(dtype)).isfinite().all()))
