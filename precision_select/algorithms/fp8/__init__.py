"""FP8 inputs. Start with `method.py`."""
