"""The exceptions, and the one form that their messages take."""

import importlib
from collections.abc import Iterable
from types import ModuleType


class PrecisionSelectError(Exception):
    """Base of every error that this library raises. Each also derives from the built-in that fits."""


class BadTypeError(PrecisionSelectError, TypeError):
    """An argument of the wrong kind."""


class HiddenValuesError(BadTypeError, RuntimeError):
    """A tensor whose values are not at its address, as they are."""


class BadValueError(PrecisionSelectError, ValueError):
    """An argument, setting or file of the right kind that cannot be used."""


class MismatchError(BadValueError):
    """Operands whose shapes or places do not fit each other."""


class OutOfReachError(BadValueError):
    """A tolerance that no precision meets."""


class BadIndexError(PrecisionSelectError, IndexError):
    """A row or expert that a weight does not have, or an axis that an array does not."""


class MissingNameError(PrecisionSelectError, KeyError):
    """A tensor that a file does not have."""


class UnavailableError(PrecisionSelectError, RuntimeError):
    """A device or library that the request needs is missing, or refuses it."""


class FileError(PrecisionSelectError, OSError):
    """A file that cannot be opened."""


class MissingFileError(FileError, FileNotFoundError):
    pass


class ForbiddenFileError(FileError, PermissionError):
    pass


class FolderError(FileError, IsADirectoryError):
    pass


def file_error(error: OSError) -> FileError:
    """The same kind of OSError, and also one of ours."""
    kind = next((kind for kind in FileError.__subclasses__() if type(error) in kind.__bases__), FileError)
    return kind(error.errno, error.strerror, error.filename)


def one_of(choices: Iterable[object]) -> str:
    """'a, b or c'."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def must_be(argument: str, accepted: str, arrived: object) -> str:
    """The argument, what is accepted, then what arrived."""
    shown = " ".join(repr(arrived).splitlines())
    if len(shown) > 120:
        shown = f"a {type(arrived).__name__}"
    return f"{argument} must be {accepted}; got {shown}"


def optional_import(module: str, purpose: str, extra: str) -> ModuleType:
    """Import a package from one of our extras, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs the package {module.partition('.')[0]}; install it with "
            f'pip install ".[{extra}]" in a clone of precision_select'
        ) from error
