"""Splits a file into statements."""

import re
from collections.abc import Iterator

_BLOCK_COMMENT_EDGE = re.compile(r"(?m)^[ \t]*[%#]([{}])[ \t]*$")
# A quote after a value transposes it, and any other starts a string.
_REMARK_OR_STRING = re.compile(
    r"""[%#].*|\.\.\..*\n?|'(?<![\w)\]}.']')(?:[^'\n]|'')*+'|"(?:[^"\n]|"")*+\""""
)
# A table is one token, so that its numbers are passed over quickly.
_PUNCTUATION = re.compile(r"\[[^\[\]]*+\]|\{[^{}]*+\}|[][(){};,\n]")
_CONTINUED = "\v"  # A space, which still counts as a line.


def statements(text: str) -> Iterator[tuple[int, str]]:
    """Each with the line that it starts on. Comments are gone, and every string is emptied."""
    text = _without_block_comments(text.replace("\xa0", " ").replace(_CONTINUED, " "))
    text = _REMARK_OR_STRING.sub(_emptied, text) + "\n"
    line, start, depth = 1, 0, 0
    for mark in _PUNCTUATION.finditer(text):
        if len(mark[0]) > 1:
            continue
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth <= 0 and mark[0] in ";,\n":
            if statement := text[start : mark.start()].strip():
                yield line, statement
            line += _lines_in(text[start : mark.end()])
            start, depth = mark.end(), 0
    if depth > 0:
        raise ValueError(f"line {line}: a bracket is never closed, so the file may be truncated")


def _lines_in(text: str) -> int:
    return text.count("\n") + text.count(_CONTINUED)


def _emptied(found: re.Match[str]) -> str:
    return "" if found[0][0] in "%#" else _CONTINUED if found[0][0] == "." else '""'


def _without_block_comments(text: str) -> str:
    """They may be nested. Their lines are left, empty."""
    kept, start, depth = [], 0, 0
    for edge in _BLOCK_COMMENT_EDGE.finditer(text):
        passed = text[start : edge.start()]
        kept.append("\n" * passed.count("\n") if depth else passed)
        start, depth = edge.end(), depth + 1 if edge[1] == "{" else max(depth - 1, 0)
    return "".join(kept) + ("" if depth else text[start:])
