"""Follows a file's statements, and keeps its variables."""

import re
from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from hotloop._files.matlab.expressions import Expression
from hotloop._files.matlab.statements import statements
from hotloop._files.matlab.tables import Literal, Matrix, check_size, read_table

Constants: TypeAlias = Mapping[str, Mapping[str, int]]
"""Functions that only name constants: for each, what it returns, in order."""

_NAME = r"[a-z]\w*(?:\.[a-z]\w*)*"
_ASSIGNMENT = re.compile(rf"(?is)({_NAME})\s*(\(.*?\))?\s*=(?!=)\s*(.*)")
_NAMING = re.compile(r"(?i)\[([\w\s,~]*)\]\s*=\s*(\w+)(?:\(\))?")
_LITERAL = re.compile(r'""|struct(?:\(\))?|\[[^\[\]]*\]|\{[^{}]*\}')
_OPENERS = ("if", "for", "parfor", "while", "switch", "try")


def read_variables(
    text: str, constants: Constants, tables: Mapping[str, Collection[int]]
) -> tuple[str | None, dict[str, Matrix | Literal]]:
    """The function's result's name, if it has just one; and the variables when it ends.

    A structure's field goes by its whole name, in lower case. `tables` has the usual widths of
    those variables and fields that are sure to be needed.
    """
    script = _Script(constants, tables)
    for line, statement in statements(text):
        try:
            # What is invalid here would be complex in MATLAB, or is a mistake.
            with np.errstate(all="ignore", invalid="raise"):
                if not script.follow(statement):
                    return script.result, script.variables
        except (ValueError, FloatingPointError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise ValueError(f"line {line}: {cause}") from None
    if script.branches:
        raise ValueError("an `if` has no `end`, so the file may be truncated")
    return script.result, script.variables


class _Script:
    def __init__(self, constants: Constants, tables: Mapping[str, Collection[int]]) -> None:
        self._constants, self._tables = constants, tables
        self._has_begun = False
        self._spellings: dict[str, str] = {}
        self.result: str | None = None
        self.variables: dict[str, Matrix | Literal] = {}
        # For each open block: whether this branch is being "taken", an earlier one was ("over"), or
        # a later one may be ("waiting").
        self.branches: list[str] = []

    def follow(self, statement: str) -> bool:
        """Returns whether the function goes on."""
        word, rest = re.findall(r"(?s)(\w*)\s*(.*)", statement)[0]
        word = word.lower()
        is_first, self._has_begun = not self._has_begun, True
        is_skipped = bool(self.branches) and self.branches[-1] != "taken"
        if word == "function" and is_first:
            named = re.match(r"\[?\s*(\w+)\s*\]?\s*=", rest)
            self.result = named[1].lower() if named else None
        elif word == "function" and not self.branches:
            return False  # Nothing here can call a second one.
        elif word == "if" or (word in _OPENERS and is_skipped):
            self.branches.append("over" if is_skipped else self._branch(rest))
        elif word in ("else", "elseif") and self.branches:
            is_waiting = self.branches[-1] == "waiting"
            self.branches[-1] = (
                self._branch(rest if word == "elseif" else "1") if is_waiting else "over"
            )
            return self.follow(rest) if word == "else" and rest else True
        elif re.fullmatch(rf"end(?:function|{'|'.join(_OPENERS)})?", word) and not rest:
            return bool(self.branches and self.branches.pop())
        elif not is_skipped:
            if word == "return" and not rest:
                return False
            self._perform(statement)
        return True

    def _branch(self, condition: str) -> str:
        value = self._evaluate(condition)
        return "taken" if value.size and value.all() else "waiting"

    def _perform(self, statement: str) -> None:
        if assignment := _ASSIGNMENT.fullmatch(statement):
            name, index, source = assignment.groups()
            self._assign_part(name, index, source) if index else self._assign(name, source)
        elif (naming := _NAMING.fullmatch(statement)) and naming[2].lower() in self._constants:
            names = naming[1].replace(",", " ").split()
            self._define(
                dict(zip(names, self._constants[naming[2].lower()].values(), strict=False))
            )
        elif statement.lower() in self._constants:
            self._define(self._constants[statement.lower()])
        else:
            hint = "; write decimals with a point" if statement.isdigit() else ""
            raise ValueError(f"{' '.join(statement[:40].split())!r} is not understood{hint}")

    def _define(self, constants: Mapping[str, int]) -> None:
        self.variables |= {name: np.array([[float(value)]]) for name, value in constants.items()}

    def _assign(self, name: str, source: str) -> None:
        key = self._key(name)
        # A structure is only its fields here, and they would outlive it.
        if any(each.startswith(f"{key.lower()}.") for each in self.variables):
            raise ValueError(f"it replaces the whole of {name}")
        widths = self._tables.get(key.lower().rpartition(".")[2])
        if not _LITERAL.fullmatch(source):
            self._keep(key, self._evaluate(source))
        elif widths and source[0] == "[":
            self._keep(key, read_table(source[1:-1], self._evaluate, name, widths))
        elif source[0] == "[" and re.search(r"(?<![\d.])[A-Za-z]", source) and '"' not in source:
            self._keep(key, self._evaluate(source))  # The names in it may change later.
        else:
            self.variables[key] = Literal(source)

    def _keep(self, key: str, value: Matrix) -> None:
        self.variables[key] = value.copy()
        check_size(sum(getattr(each, "size", 0) for each in self.variables.values()))

    def _assign_part(self, name: str, index: str, source: str) -> None:
        value = self._evaluate(source)
        if (array := self._look_up(name)) is None:
            raise ValueError(f"{name} is not defined")
        positions = Expression(index, self._look_up).positions_in(array)
        deletes = Literal(source).is_empty
        changed = _without(array, *positions) if deletes else _with(array, positions, value)
        self._keep(self._known_as(name), changed)

    def _evaluate(self, source: str) -> Matrix:
        return Expression(source, self._look_up).value()

    def _key(self, name: str) -> str:
        """A field may be in any case, as in a file that was recased, but always in the same."""
        if "." not in name:
            return name
        if (first := self._spellings.setdefault(name.lower(), name)) != name:
            raise ValueError(f"{name} differs from {first} only in case")
        return name.lower()

    def _known_as(self, name: str) -> str:
        """Case matters where it tells variables apart. Otherwise, a file may have been recased."""
        forms = self._key(name), name.upper(), name.lower()
        return next((form for form in forms if form in self.variables), name)

    def _look_up(self, name: str) -> Matrix | None:
        value = self.variables.get(key := self._known_as(name))
        if not isinstance(value, Literal):
            return value
        if value.source[0] != "[":
            raise ValueError(f"{name} does not hold numbers")
        table = self.variables[key] = self._evaluate(value.source)
        return table


def _with(array: Matrix, positions: tuple[Matrix, ...], value: Matrix) -> Matrix:
    shape = tuple(each.size for each in positions)
    is_vector = 1 in shape and 1 in value.shape and value.size == np.prod(shape)
    if value.size != 1 and value.shape != shape and not is_vector:
        raise ValueError(f"it puts {value.shape} values in {shape} places")
    added = max(positions[0].max(initial=-1) + 1 - len(array), 0)
    changed = np.pad(array.astype(float), ((0, added), (0, 0)))
    changed[positions] = value if value.size == 1 else value.reshape(shape)
    return changed


def _without(array: Matrix, rows: Matrix, columns: Matrix) -> Matrix:
    if len(np.unique(columns)) < array.shape[1] or (rows >= len(array)).any():
        raise ValueError("only whole rows that are there can be deleted")
    return np.delete(array, rows.ravel(), axis=0)
