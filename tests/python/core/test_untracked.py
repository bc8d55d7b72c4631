"""A plain call on a tensor that autograd follows gives its usual result, and one warning."""

import warnings

import pytest
from operations import CAPTURABLE, WAITING, Inputs, bits_of

import hotloop
from hotloop import lbfgs, loss, match, rows

pytestmark = pytest.mark.torch

# Their results are integers, or their only real arguments are an objective's.
SILENT = {"rows.route", "loss.mean_divisor", "lbfgs.Solver.ask", "lbfgs.Solver.result"}
SILENT |= {"match.coverage", "match.upsample", "match.smooth", "match.histogram"}
SILENT |= {"loss.merge_summaries"}
# These take no arrays. The warning comes when their factors are made.
SILENT |= {"sparse.Factors.slogdet", "sparse.Factors.inertia", "sparse.Factors.condition"}


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, caught


@pytest.mark.parametrize("name", [*CAPTURABLE, *WAITING])
def test_every_operation_says_so(torch, name):
    scenario = (CAPTURABLE | WAITING)[name]
    expected, caught = warnings_of(scenario(Inputs(torch.tensor)))
    assert not caught
    inputs = Inputs(torch.tensor)
    call = scenario(inputs)
    for array in inputs.arrays:
        array.requires_grad_(array.is_floating_point())
    result, caught = warnings_of(call)
    assert bits_of(result) == bits_of(expected)
    assert bool(caught) == (name not in SILENT)
    assert len({(str(each.message).partition(":")[0], each.lineno) for each in caught}) == len(
        caught
    )


def test_the_warning_names_the_form_to_use_and_points_at_the_caller(torch, device):
    a = torch.ones(3, 2, device=device, requires_grad=True)
    ids = torch.tensor([0, 1, 1], device=device)
    for call, form in (
        (lambda: a + rows.gather(a, ids), "hotloop.torch.Embedding"),
        (lambda: rows.scatter(a * 2, ids, a * 3), "index_copy"),
        (lambda: rows.scatter_add(torch.zeros_like(a), ids, a), "index_add"),
        (lambda: rows.gather(a.detach(), ids, out=a * 2), "tracks out"),
        (lambda: match.warp(a[None], ids.new_zeros(1, 1, 2)), "hotloop.torch.warp"),
        (lambda: loss.cross_entropy(a, ids), "hotloop.torch.cross_entropy"),
    ):
        _, (warning,) = warnings_of(call)
        assert form in str(warning.message)
        assert (warning.category, warning.filename) == (UserWarning, __file__)


def test_a_tangent_is_tracked_too(torch):
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        table = torch.ones(3, 2)
        dual = forward_ad.make_dual(table, table)
        assert not warnings_of(lambda: rows.gather(table, [0]))[1]
        assert len(warnings_of(lambda: rows.gather(dual, [0]))[1]) == 1


@pytest.mark.filterwarnings("error")
def test_as_an_error_it_comes_before_any_writing(torch):
    table = torch.zeros(2, 2)
    with pytest.raises(UserWarning):
        rows.scatter(table, [0], torch.ones(1, 2, requires_grad=True))
    assert not table.any()


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_is_silent_where_no_gradient_is_lost(torch):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        rows.scatter_add(weight, [0], torch.ones(1, 2))
    assert hotloop.to_host(weight).tolist() == [[2, 2], [1, 1]]

    def by_autograd(x):
        f = x.requires_grad_().square().sum(1)
        return f, torch.autograd.grad(f.sum(), x)[0]

    assert lbfgs.minimize(by_autograd, torch.ones(2, 3)).ok.all()
