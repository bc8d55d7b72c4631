"""The columns of MATPOWER's tables that Python reads, from 0."""

BUS_I, VMAX, VMIN = 0, 11, 12
F_BUS, T_BUS, BR_STATUS = 0, 1, 10
RATINGS = {"A": 5, "B": 6, "C": 7}
