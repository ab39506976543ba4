"""What `run` has each new Python process start with. See `sitecustomize.py`."""
