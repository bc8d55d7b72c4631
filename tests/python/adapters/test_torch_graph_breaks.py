"""Calls that torch.compile cannot put in a graph still work inside a compiled function."""

import sys

import numpy as np
import pytest
import scipy.sparse

import hotloop
from hotloop import fit, lbfgs, loss, match, rows, sparse

pytestmark = pytest.mark.torch


def bowl(x):
    return (x * x).sum(-1), 2 * x


def line(t, slope):
    return slope * t


def three_rounds(x):
    solver = lbfgs.Solver(x)
    for _ in range(3):
        solver.tell(*bowl(solver.ask()))
    return solver.result().x


CALLS = {
    "bag": lambda x: rows.bag(x, x[:, 0].long(), x.new_tensor([0, 5]).long()),
    "token_stats": lambda x: loss.token_stats(x, x[:, 0].long()).entropy,
    "solve": lambda x: sparse.solve(scipy.sparse.csr_array(np.eye(5, dtype="f4")), x[:, 0]).x,
    "minimize": lambda x: lbfgs.minimize(bowl, x).x,
    "Solver": three_rounds,
    "curve_fit": lambda x: fit.curve_fit(line, x[0], x, [1.0]).params,
    "nearest": lambda x: match.nearest(x[None], x[None] + 1).score,
    "match_histograms": lambda x: match.match_histograms(x[None], x[None] + 1),
    "Index": lambda x: match.Index(x).search(x, 2)[0],
    "torch.minimize": lambda x: hotloop.torch.minimize(lambda y: bowl(y)[0], x).x,
    "torch.curve_fit": lambda x: hotloop.torch.curve_fit(line, x[0], x, [1.0]).params,
}


# The compiler remarks on each function of the extension that it meets.
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_the_eager_one(torch, monkeypatch, name):
    from torch._dynamo.variables.builder import VariableBuilder

    import hotloop.torch  # noqa: F401

    def work(x):
        return CALLS[name](2 * x) + 1

    x = torch.rand(5, 3)
    expected = work(x)
    seen, wrap = [], VariableBuilder._wrap
    monkeypatch.setattr(VariableBuilder, "_wrap", lambda own, it: seen.append(it) or wrap(own, it))
    torch.compiler.reset()
    assert torch.equal(torch.compile(work, backend="eager")(x), expected)
    # Its own imports could change the modules while it walks through them, which would stop it.
    assert not any(each is sys.modules for each in seen)
