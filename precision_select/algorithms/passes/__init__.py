"""The passes over memory before and after a GEMM. Start with `staging.py`, which puts them into a plan."""
