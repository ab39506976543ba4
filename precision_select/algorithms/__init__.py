"""One folder for each algorithm, with all of it: what it accepts, its error, its plan, its kernels and its imitation.

Start with `method.py`, which says what an algorithm supplies, and `registry.py`, which lists them. The folders passes,
host and checks hold what they share.
"""
