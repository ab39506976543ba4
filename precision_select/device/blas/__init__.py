"""cuBLAS and cuBLASLt. Start with `gemms.py`, from views to their arguments; `interface.py` is what both share."""
