"""`precision-select trial`. Start with `command.py`; `outputs.py` finds the numbers, and `answers.py` compares them."""
