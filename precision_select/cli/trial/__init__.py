"""`precision-select trial`. Start with `command.py`.

`inside/` runs within the program, and samples the values that leave the GPU. `records.py` is the form in which they
are kept, `pools.py` measures how far they moved, and `answers.py` judges that.
"""
