"""warp and vote are linear in their source, so their gradients must be their transposes."""

from functools import partial

import pytest

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("patch", [None, 1, 3, 31])
@pytest.mark.parametrize(("sources", "fields"), [((), ()), ((2,), (2,)), ((1,), (3,)), ((3,), ())])
def test_the_gradient_is_the_transpose(torch, device, patch, sources, fields):
    import hotloop.torch

    copy = hotloop.torch.warp if patch is None else partial(hotloop.torch.vote, patch=patch)
    source = torch.randn(*sources, 2, 3, 4, device=device, requires_grad=True)
    field = torch.stack([torch.randint(n, (*fields, 5, 2), device=device) for n in (4, 3)], -1)
    field[..., 1, 1, :] = -1
    out = copy(source, field)
    upstream = torch.randn_like(out)
    out.backward(upstream)
    units = torch.eye(source.numel(), device=device).view(-1, *source.shape)
    expected = torch.stack([(copy(unit, field) * upstream).sum() for unit in units])
    torch.testing.assert_close(source.grad, expected.view_as(source))


def test_warp_has_second_derivatives(torch, device):
    from hotloop.torch import warp

    source = torch.randn(2, 3, 3, dtype=torch.float64, device=device, requires_grad=True)
    field = torch.randint(3, (4, 2, 2), device=device)
    assert torch.autograd.gradgradcheck(lambda x: warp(x, field), source)
