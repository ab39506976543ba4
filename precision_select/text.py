"""Showing names that come from files and users."""


def printable(text: object) -> str:
    """One line, with control characters spelled out so that no terminal acts on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
