"""Factorizations that are rebuilt from our products, with the library's own routines on the small blocks.

Start with `base.py`, which says what each one has, and then `cholesky.py`. No module here names an array library.
"""
