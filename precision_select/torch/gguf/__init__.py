"""`from_gguf`: transformers' model of a GGUF file.

Start with `models.py`. `architectures.py` has what differs among models, and `layers.py` holds quantized weights.
"""
