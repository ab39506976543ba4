"""The part of `trial` that runs in the program's processes. Start with `joining.py`."""
