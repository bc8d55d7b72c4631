"""The arguments that say how scenarios differ from their case, and where they are solved."""

import operator
from collections.abc import Iterable
from typing import TypeAlias

from hotloop._arrays import Call
from hotloop._runtime import info
from hotloop.grid._case import Case

Outages: TypeAlias = Iterable[Iterable[int]]
"""For each scenario, the rows that it takes out of service."""
Lists: TypeAlias = list[list[int]]


def listed(
    operation: str, case: Case, outages: Outages | None, generator_outages: Outages | None
) -> tuple[Lists | None, Lists | None]:
    """Both arguments, as lists of rows that the case has."""
    return (
        _listed(f"{operation}: outages", outages, len(case.branch), "branches"),
        _listed(f"{operation}: generator_outages", generator_outages, len(case.gen), "generators"),
    )


def _listed(name: str, outages: Outages | None, count: int, plural: str) -> Lists | None:
    if outages is None:
        return None
    lists: Lists = []

    def checked(row: int) -> int:
        if isinstance(row, bool):  # A mask would be taken for rows 0 and 1.
            raise TypeError
        if not 0 <= (row := operator.index(row)) < count:
            raise IndexError(
                f"{name}[{len(lists)}] has row {row}, out of range for {count} {plural}"
            )
        return row

    try:
        for rows in outages.tolist() if hasattr(outages, "tolist") else outages:
            lists.append([checked(row) for row in rows])
    except TypeError:
        rule = "must have a list of integer rows for each scenario, as in [[0], [3, 4]]"
        raise TypeError(f"{name} {rule}") from None
    return lists


def chosen_gpu(operation: str, device: object) -> int:
    """-1 for the CPU. By default it is the current GPU, if there is any."""
    if device is None:
        device = "cuda" if info().gpus else "cpu"
    return Call(operation).gpu_index(device)
