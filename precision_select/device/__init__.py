"""What runs on a GPU, whatever the algorithm: views of memory, plans, the compilers and cuBLAS.

Start with `views.py` and `plans.py`, which are plain data. `bound_plans.py` turns a plan into launches.
"""
