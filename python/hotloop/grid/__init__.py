"""AC power flow for batches of scenarios on one grid, and contingency studies.

Buses, generators and branches go by their rows in the case's tables, from 0.
"""

from hotloop.grid._case import Case, load
from hotloop.grid._flow import Flow, Status, power_flow
from hotloop.grid._study import Study, contingencies

__all__ = ["Case", "Flow", "Status", "Study", "contingencies", "load", "power_flow"]
