"""The losses and the embedding against Hugging Face's models. Only distilgpt2 needs the network."""

import copy

import pytest

pytestmark = pytest.mark.torch

TEXTS = [
    "The ferry leaves at nine, and the last one comes back at dusk.",
    "It rained, so we stayed in.",
]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers", minversion="5")


@pytest.fixture
def ht():
    import hotloop.torch

    return hotloop.torch


@pytest.fixture(scope="module")
def gpt(transformers, distilgpt2):
    """The model, and a padded batch with its labels."""
    model = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    return model, batch, batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)


def assert_same_step(torch, got, expected):
    """Each is a loss and the parameters that it depends on."""
    values = [(loss, *torch.autograd.grad(loss, list(leaves))) for loss, leaves in (got, expected)]
    for ours, theirs in zip(*values, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()
    assert got[0].item() == pytest.approx(expected[0].item(), rel=1e-5)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("items", [None, 64])
def test_distilgpt2s_loss_and_gradients(torch, ht, gpt, device, fused, items):
    theirs, batch, labels = gpt
    ours = copy.deepcopy(theirs).to(device)
    ours.transformer.wte = ht.Embedding(1, 1)
    ours.transformer.wte.weight = head = ours.lm_head.weight

    inputs = {name: tensor.to(device) for name, tensor in batch.items()}
    hidden, targets = ours.transformer(**inputs).last_hidden_state[:, :-1], labels[:, 1:].to(device)
    if fused:
        loss = ht.linear_cross_entropy(hidden, head, targets, None, 2 << 20, denominator=items)
    else:
        loss = ht.cross_entropy(hidden @ head.T, targets, denominator=items)

    theirs.to(device)
    expected = theirs(**inputs, labels=labels.to(device), num_items_in_batch=items).loss
    assert_same_step(torch, (loss, ours.parameters()), (expected, theirs.parameters()))


@pytest.mark.parametrize("padded", [False, True])
def test_mixtrals_balance_loss_and_gradients(torch, ht, transformers, device, padded):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.2
    )
    model = transformers.MixtralForCausalLM(config).to(device)
    routers = [layer.mlp.gate.weight for layer in model.model.layers]
    ids = torch.randint(50, (3, 9), device=device)
    mask = (torch.arange(9) < torch.tensor([[9], [4], [6]])).to(device) if padded else None

    def run():
        return model(ids, attention_mask=mask, output_router_logits=True)

    # Mixtral pools the tokens of all its layers.
    logits = torch.cat(run().router_logits)
    pooled = mask.flatten().repeat(2) if padded else None
    routing = ht.router_loss(logits, config.num_experts_per_tok, mask=pooled)
    assert_same_step(torch, (routing.loss, routers), (run().aux_loss, routers))


def test_switch_transformers_balance_and_z_losses(torch, ht, transformers, device):
    from transformers.models.switch_transformers import modeling_switch_transformers as switch

    logits = torch.randn(3, 10, 8, device=device, requires_grad=True)
    expected = switch.load_balancing_loss_func(logits.softmax(-1), logits.argmax(-1))
    expected = expected + 0.1 * switch.router_z_loss_func(logits)
    routing = ht.router_loss(logits.flatten(0, 1), 1, z_loss=0.1, sequences=[0, 10, 20, 30])
    assert_same_step(torch, (routing.loss, [logits]), (expected, [logits]))


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("experts", "groups", "k"), [(16, 4, 3), (256, 8, 8), (640, 40, 5)])
def test_deepseek_v3s_router(torch, ht, transformers, device, normalize, experts, groups, k):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

    config = transformers.DeepseekV3Config(
        hidden_size=16,
        moe_intermediate_size=4,
        n_routed_experts=experts,
        n_group=groups,
        topk_group=groups // 2,
        num_experts_per_tok=k,
        norm_topk_prob=normalize,
        routed_scaling_factor=2.5,
    )
    layer, hidden = DeepseekV3MoE(config).to(device), torch.randn(50, 16, device=device)
    router = layer.gate
    torch.nn.init.normal_(router.weight, std=0.4)
    bias = router.e_score_correction_bias.uniform_(0, 0.3)
    # Earlier releases of transformers choose the experts in the layer, later ones in the router.
    routed = router(hidden)
    chosen, gates = (
        routed[:0:-1] if isinstance(routed, tuple) else layer.route_tokens_to_experts(routed)
    )
    routing = ht.router_loss(
        hidden @ router.weight.T,
        k,
        scores="raw_sigmoid",
        normalize=normalize,
        expert_bias=bias,
        groups=groups,
        top_groups=groups // 2,
        scaling_factor=2.5,
    )
    assert torch.equal(routing.experts.sort().values, chosen.sort().values)
    worth = torch.randn(50, experts, device=device)
    ours, theirs = (
        (g * worth.gather(1, e)).square().sum() for e, g in (routing[1:], (chosen, gates))
    )
    assert_same_step(torch, (ours, [router.weight]), (theirs, [router.weight]))
