"""Turns a NumPy function into C++ that gives its value and its derivatives.

The function is called once with symbols in place of numbers (symbols.py), and what it does to them
is recorded (recording.py) as a graph of a few dozen primitives (graph.py, functions.py). The
derivatives are more nodes of that graph (derivatives.py), and all become statements (source.py).
"""

from hotloop._compile.tracing.derivatives import gradient
from hotloop._compile.tracing.errors import TraceError, run
from hotloop._compile.tracing.graph import Graph, Node, ancestors
from hotloop._compile.tracing.recording import Recording
from hotloop._compile.tracing.source import name_of, statements, stores

__all__ = [
    "Graph",
    "Node",
    "Recording",
    "TraceError",
    "ancestors",
    "gradient",
    "name_of",
    "run",
    "statements",
    "stores",
]
