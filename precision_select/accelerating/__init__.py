"""Unchanged programs: the hooks that bring a library's own products through us."""
