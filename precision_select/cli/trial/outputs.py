"""A program's output, as lines of numbers within text. It is read a piece at a time, whatever its size."""

import functools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_PIECE, _LONGEST_MATCH, _LONGEST_LABEL, _MOST_NUMBERS, _SHOWN = 2**16, 2**10, 40, 1000, 100

# Digits within a word, as in float32, are text.
_DIGITS = (
    r"(?:(?<!\d,)\d{1,3}(?:,\d{3}){1,9}\.\d{1,99}(?!,?\d)|\d{1,99}(?:\.\d{0,99})?|\.\d{1,99})(?:[eE][-+]?\d{1,3})?"
)
_NUMBER = rf"(?:[-+]|(?<![\w.]))(?:{_DIGITS}|(?i:nan|inf(?:inity)?)j?\b)"
_TIME = r"(?:[mun\u00b5\u03bc]?s(?:ecs?)?|(?i:(?:milli|micro|nano)?seconds?|secs?|minutes?|mins|hours?|hrs?))"
_RATE = (
    rf"(?:(?:\w{{0,20}} ?/ ?|\w{{1,20}} per )(?:{_TIME}|min|h)|{_TIME}(?: ?/ ?| per )\w{{1,20}}"
    r"|(?i:[kmgtp]?(?:flop|[bf]p)s|[kmgtp]ops|[kmg]?hz))"
)
_UNIT = rf"(?:{_RATE}|{_TIME})"
_TIMINGS = (
    rf"{_NUMBER}(?: ?(?:\u00b1|\+/?-) ?{_DIGITS})? {{0,9}}(?:{_UNIT}(?![\w='])|min\b(?! *[:=\d-]))",  # 1.2 ± 0.1 ms
    rf"(?<![\w.])(?:\d{{1,9}}(?:h|m|min) ?)+{_DIGITS} ?(?:s|m|min)\b",  # 1m 3s
    r"(?<![\w.])\d{1,9}(?::\d\d){1,2}(?:[.,]\d{1,9})?(?!\d)",  # 0:01:03
)
_ADDRESS = r"\b0x[\da-fA-F]{1,16}"
_UNSEEN = re.compile(r"\x1b\[[\d;?]{0,99}[A-Za-z]|\0")  # colours, and the zeros between the letters of UTF-16
_TOKEN = re.compile(rf"(?=[-+.\dnNiI])(?:(?P<address>{_ADDRESS})|(?P<timing>{'|'.join(_TIMINGS)})|{_NUMBER})")
# A unit before its number, as in "time (s): 3" and "tokens/s=45".
_LABEL = re.compile(rf"(?:[(\[]{_UNIT}[)\]] ?[:=]?|(?:_{_TIME}|\b{_RATE}|\b(?i:seconds)) ?[:=]) *\Z")
_LABELS_END = re.compile(
    r"(?i:[scdezr][)\]]|[scdezr] ?[:=])|/| per "
)  # most text has none of these, which is quick to see


class Printed(NamedTuple):
    """A number, or the start of a line."""

    text: str
    line: int
    piece: str  # of the output
    column: int  # in that piece

    def in_context(self) -> str:
        start = max(0, min(self.column - _SHOWN // 2, len(self.piece) - _SHOWN))
        shown = self.piece[start : start + _SHOWN]
        return "..." * (start > 0) + shown.strip() + "..." * (start + _SHOWN < len(self.piece))


@dataclass
class Line:
    """The lines over which an array wraps count as one, and a line of very many numbers as several."""

    start: Printed
    wording: int = 0  # a checksum of the text and the numbers' places in it, without spaces and timings
    numbers: list[Printed] = field(default_factory=list)
    timings: int = 0
    open_brackets: int = 0

    def add_text(self, text: str) -> None:
        self.wording = zlib.crc32("".join(text.split()).encode(), self.wording)
        self.open_brackets += text.count("[") - text.count("]")

    @property
    def is_empty(self) -> bool:
        return not (self.wording or self.timings)


class _Token(NamedTuple):
    start: int
    end: int
    kind: str | None  # "address", "timing", or None for a number


class _Piece(NamedTuple):
    """A line, or a part of a long one. Only what lies from `start` to `end` is its own; the rest is context."""

    text: str
    start: int
    end: int
    tokens: list[_Token]


def lines_of(path: Path) -> Iterator[Line]:
    line, number = Line(Printed("", 1, "", 0)), 1
    for text, done, end, tokens in _pieces(path):
        if not done and not (line.open_brackets > 0 and text[:1] in " \t"):
            yield from [line] * (not line.is_empty)
            line = Line(Printed("", number, text, 0))
        for token in tokens:
            line.add_text(text[done : token.start])
            done = token.end
            if token.kind:
                line.timings += token.kind == "timing"
                continue
            if len(line.numbers) == _MOST_NUMBERS:
                yield line
                line = Line(Printed("", number, text, token.start), open_brackets=line.open_brackets)
            line.add_text("#")
            line.numbers.append(Printed(text[token.start : token.end], number, text, token.start))
        line.add_text(text[done:end])
        number += text.endswith("\n")
        if text.endswith("\r"):  # a terminal would write over it, as for a progress bar
            line = Line(line.start)
    yield from [line] * (not line.is_empty)


def _pieces(path: Path) -> Iterator[_Piece]:
    with path.open(encoding="utf-8", errors="backslashreplace", newline="") as file:
        context = rest = ""
        while (read := file.readline(_PIECE)) or rest:
            text, start = context + _UNSEEN.sub("", rest + read), len(context)
            tokens, end, context, rest = _tokens(text, start), len(text), "", ""
            if len(read) == _PIECE and read[-1] not in "\r\n":  # its last token may be cut short
                end = max(start, end - _LONGEST_MATCH)
                tokens = [token for token in tokens if token.start < end]
                end = max(end, tokens[-1].end if tokens else 0)
                context, rest = text[:end][-_LONGEST_LABEL:] or " ", text[end:]
            yield _Piece(text, start, end, tokens)


@functools.lru_cache(4)  # the outputs are read side by side, and most of their lines are equal
def _tokens(text: str, start: int) -> list[_Token]:
    may_have_labels = _LABELS_END.search(text)

    def kind_of(match: re.Match[str]) -> str | None:
        before = max(0, match.start() - _LONGEST_LABEL), match.start()
        return match.lastgroup or ("timing" if may_have_labels and _LABEL.search(text, *before) else None)

    return [_Token(*match.span(), kind_of(match)) for match in _TOKEN.finditer(text, start)]
