"""`einsum` and `tensordot`. Start with `calls.py`; `pairwise.py` runs the steps, and `checking.py` measures them."""
