"""Benchmarks for every family: `python -m bench`. docs/performance.md gives the method."""
