"""A head split by classes, and a patched model under FSDP2."""

import copy
import warnings

import pytest
import torch

import hotloop
import hotloop.torch
from hotloop import distributed

CLASSES = 301


@pytest.mark.parametrize("budget", [2000, 1 << 29])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "skip_ignored": True, "softcap": 3.0, "logit_scale": 0.5},
        {"label_smoothing": 0.1, "z_loss": 0.01, "class_weight": None, "denominator": 7},
    ],
)
def test_a_split_head_equals_one_process(world, budget, options):
    part, targets = world.part(CLASSES), torch.randint(CLASSES, (3, 7))
    targets[1, 2:] = -100
    if "class_weight" in options:
        options = options | {"class_weight": torch.rand(CLASSES)}
    whole = [torch.randn(n).requires_grad_() for n in ((3, 7, 8), (CLASSES, 8), (CLASSES,))]
    own = [each.detach().requires_grad_() for each in (whole[0], whole[1][part], whole[2][part])]
    expected = hotloop.torch.linear_cross_entropy(*whole[:2], targets, whole[2], **options)
    got = distributed.linear_cross_entropy(
        *own[:2], targets, own[2], budget, first_class=part.start, classes=CLASSES, **options
    )
    upstream = torch.randn_like(expected)
    torch.autograd.backward((got, expected), (upstream, upstream))
    torch.testing.assert_close(
        [got, *(each.grad for each in own)],
        [expected, whole[0].grad, whole[1].grad[part], whole[2].grad[part]],
    )


@pytest.mark.parametrize("mistake", ["first_class", "targets", "softcap", "shape"])
def test_one_ranks_mistake_is_an_error_on_all(world, mistake):
    if world.size == 1:
        pytest.skip("it needs a second rank")
    part, targets = world.part(CLASSES), torch.arange(6)
    given = {"first_class": part.start, "classes": CLASSES, "targets": targets}
    if world.last:
        given |= {
            "first_class": {"first_class": 0},
            "targets": {"targets": targets + 1},
            "softcap": {"softcap": 5.0},
            "shape": {"local_bias": torch.ones(1, 1)},
        }[mistake]

    def work():
        with warnings.catch_warnings(action="ignore"):
            distributed.linear_cross_entropy(
                torch.ones(6, 4), torch.ones(CLASSES, 4)[part], **given
            )
        hotloop.synchronize()

    words = "bias must have shape" if world.last and mistake == "shape" else "hold each class once"
    with pytest.raises(ValueError, match=words):
        work()


@pytest.mark.parametrize("head", ["tied", "in the root", "on its own"])
def test_a_patched_model_under_fsdp(world, head):
    if world.size != 2 or torch.__version__ < "2.6":
        pytest.skip("it is tried on two ranks, with FSDP2")
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from hotloop.transformers import patch

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=50, num_attention_heads=2, tie_word_embeddings=head == "tied", **sizes
    )
    stock, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 3, 6))
    model, mesh = copy.deepcopy(stock), init_device_mesh(world.device, (2,))
    for module in (*model.model.layers, *[model.lm_head] * (head == "on its own"), model):
        fully_shard(module, mesh=mesh)
    patch(model, memory_budget=1000)
    for _ in range(2):
        model(ids[world.rank], labels=ids[world.rank]).loss.backward()
        stock(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
