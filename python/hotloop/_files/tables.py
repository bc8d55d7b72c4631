"""Reads rows of numbers from text, as programs, spreadsheets and people write them.

A comma or a space may separate two numbers, or be part of one, as in 1,5 or 1 500. Where that is in
doubt the table is read in each way, and is accepted only if all the ways that succeed agree.
"""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Lines: TypeAlias = list[tuple[int, str]]  # Each line's number in the file, and its text.

_FORTRAN_EXPONENT = re.compile(r"d(?<=[\d.]d)(?=[-+]?\d)")
# What a spreadsheet puts after # in a cell with no value: #N/A, #DIV/0!, #NV or ####.
_FAILED_CELL = r"n/a|[a-z/0]+[!?]|(?:[a-z/]+|#+)[,;\t][-+.\d]"
# A whole line, or the rest of one after a gap, but not "5%"; and Excel's line naming the separator.
_COMMENT = rf"(?m)(^[ \t]*[#%](?!{_FAILED_CELL})|[ \t]# |^```).*|\Asep=.$"
_WORD = r"(?!(?:nanj?|infj?|infinity|n/?a|null|none)\b)[^\W\d]"  # Not one that stands for a value.
_HEADING = re.compile(rf'[-",;\s(\[]*{_WORD}')
_REMARK = re.compile(rf'[,;\t][ "]*{_WORD}[^,;\t]*$')
# A row of data with a word in its first cell still holds a decimal, or cells that are numbers.
_DAMAGED_ROW = re.compile(r'\d\.\d|[,;\t][ "]*-?\d+"?(?:[,;\t]|$)|\d +-?\d')
_SEPARATOR = re.compile(r"\s*[,;]\s*| *\t *| +")
_GROUPED_BY_SPACE = re.compile(r"(?<![\d.])\d{1,3}[ \xa0\u202f]\d{3}(?!\d)")
# Signs that commas are not what separates: another separator, 1,000, or a list such as 1,5, 2,5.
_NOT_BY_COMMAS = re.compile(
    r"(?m);|[^,\s][^\S\n]+[^,\s]|\d,0\d\d|(?:^|, )[-+]?\d+,\d+, |, [-+]?\d+,\d+$"
)
# For each decimal mark, a number whose thousands may be set apart by the other mark or by spaces.
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d?\d?([{other} \xa0\u202f]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def numbered_lines(text: str, comment: str) -> Iterator[tuple[int, str]]:
    """The lines that hold something, in lower case, with Fortran's D exponents made E."""
    text = _FORTRAN_EXPONENT.sub("e", re.sub(comment, "", text.lower()))
    for number, raw in enumerate(text.split("\n"), 1):
        if line := raw.strip():
            yield number, line


def shown(line: str) -> str:
    return repr(line if len(line) <= 40 else line[:40] + "...")


def read_rows(text: str) -> NDArray[Any]:
    """Rows of numbers, separated by spaces, tabs, commas or semicolons, below any headings."""
    lines = _lines_of_numbers(text)
    if re.search(r"(?m)^\t+\S", text) and re.search(r"(?m)^[-+.\d].*\t$", text):
        raise ValueError("it has empty cells at the ends of its rows")
    doubtful = next((each for each in lines if _is_doubtful(each[1])), None)
    if doubtful is None:
        return _read_plainly(lines)

    readings = list(_read_as_formatted(lines))
    try:
        plain = _read_plainly(lines)
    except ValueError:
        if not readings:
            raise
    else:
        if _may_be_plain(lines):
            # A lone line such as 100,200,300 is a vector.
            readings = [plain, *(each for each in readings if each.size > 1)]
    if not readings or not all(np.array_equal(each, readings[0]) for each in readings[1:]):
        doubt = f"may use a decimal comma or a thousands separator: {shown(doubtful[1])}"
        raise ValueError(f"line {doubtful[0]} {doubt}; write 1234.5, and separate with spaces")
    return readings[0]


def read_lists(text: str) -> list[tuple[int, list[int]]]:
    """The same for rows of whole numbers that differ in length, each with its line's number."""
    lists = []
    for number, line in _lines_of_numbers(text):
        cells = re.sub(r'[,;"]|(?<=\d)\+', " ", line).split()
        if _quotes_a_separator([(number, line)]) and re.search(r"\d[,\s]\d{3}\b", line):
            raise ValueError(f"line {number} may use a thousands separator: {shown(line)}")
        try:
            values = [float(cell) for cell in cells]
        except ValueError:
            values = [np.nan]
        if not all(value.is_integer() for value in values) or re.search(r"\.\d{3}\b", line):
            raise ValueError(f"line {number} is not all whole numbers: {shown(line)}")
        lists.append((number, [int(value) for value in values]))
    return lists


def _lines_of_numbers(text: str) -> Lines:
    lines = [(n, line) for n, line in numbered_lines(text, _COMMENT) if line.strip('",; \t')]
    return _without_words(lines, text)


def _without_words(lines: Lines, text: str) -> Lines:
    """Leaves out a title, the columns' names and a last column of remarks, but no row of data."""
    count = 0
    for _, line in lines:
        if not (_HEADING.match(line) or (count and not line.strip('-",; \t'))):  # Dashes for units.
            break
        count += 1
    if count == len(lines):
        raise ValueError("it holds no row that is all numbers")
    if count == 0:
        return lines
    (number, header), (next_number, first_row) = lines[count - 1 : count + 1]
    if next_number == number + 1 and _DAMAGED_ROW.search(header):
        raise ValueError(f"line {number} is not all numbers: {shown(header)}")
    # pandas and R write row numbers under an empty name or none, and R quotes them.
    unnamed = re.match(r'(?:"")?[,;\t]', text.split("\n", number)[number - 1])
    if unnamed or re.fullmatch(r'"\d+"[ ,;\t][^"]+', first_row):
        raise ValueError(f"line {number} gives the first column no name; save it without row names")
    return [(number, _REMARK.sub("", line)) for number, line in lines[count:]]


def _read_plainly(lines: Lines) -> NDArray[Any]:
    """Takes every comma and every space for a separator."""
    values: list[complex] = []
    for row, (number, line) in enumerate(lines):
        bare = line.replace('"', "").replace("\xa0", " ").rstrip(",; \t").lstrip(" ")
        cells = _SEPARATOR.split(bare)
        try:
            values.extend(map(complex if "j" in line else float, cells))
        except ValueError:
            raise ValueError(f"line {number} is not all numbers: {shown(line)}") from None
        if ";" in bare and re.search(r"\d +[-+.\d]", line):
            raise ValueError(f"line {number} separates by both semicolons and spaces")
        if row == 0:
            first, width = number, len(cells)
        elif len(cells) != width:
            raise ValueError(f"line {number} has {len(cells)} values, but line {first} has {width}")
    return np.array(values).reshape(len(lines), -1)


def _is_doubtful(line: str) -> bool:
    """Whether a comma or a space may be inside a number. Plain spaces alone always separate."""
    if re.search(r'["\xa0\u202f\t;]', line.rstrip(";")) and _GROUPED_BY_SPACE.search(line):
        return True
    return re.search(r"\d,\d", line) is not None


def _may_be_plain(lines: Lines) -> bool:
    """A comma between digits is a separator only if it is what separates everywhere."""
    text = "\n".join(line for _, line in lines)
    mixed = re.search(r"\d,\d", text) and _NOT_BY_COMMAS.search(text)
    return not mixed and not _quotes_a_separator(lines)


def _quotes_a_separator(lines: Lines) -> bool:
    quoted = (cell for _, line in lines for cell in line.split('"')[1::2])
    return any(re.search(r"\d[,\s]\d", cell) for cell in quoted)


def _read_as_formatted(lines: Lines) -> Iterator[NDArray[Any]]:
    """The table under each separator and decimal mark by which all its cells are numbers."""
    separators = ";\t ," if _quotes_a_separator(lines) else ";\t "
    for separator, mark in itertools.product(separators, _NUMBER):
        texts = (line.rstrip(",; \t") for _, line in lines)
        rows = csv.reader(texts, delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(ValueError, csv.Error):
            yield np.array([[_number(cell.strip(), mark) for cell in row] for row in rows])


def _number(cell: str, mark: str) -> float:
    if not _NUMBER[mark].fullmatch(cell):
        raise ValueError(cell)
    return float(re.sub(rf"[^-+\de{mark}]", "", cell).replace(mark, "."))
