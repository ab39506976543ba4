"""One call: describe, validate, decide, look up, run."""
