"""Patched models against the same models unpatched. Only distilgpt2 needs the network."""

import copy
import inspect
import pickle
import sys

import pytest

pytestmark = pytest.mark.torch

CLASSES = 97
SIZES = {
    "vocab_size": CLASSES,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {},
    "gpt2": {},
    "phi": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "gemma3_text": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "mixtral": ROUTED,
    "qwen3_moe": {**ROUTED, "num_experts": 4, "moe_intermediate_size": 16},
}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers", minversion="5")


@pytest.fixture
def patch():
    from hotloop.transformers import patch

    return patch


@pytest.fixture
def make(torch, transformers):
    def make(name="llama", **options):
        sizes = {k: v for k, v in SIZES.items() if (name, k) != ("gpt2", "head_dim")}
        config = transformers.AutoConfig.for_model(name, **sizes | MODELS.get(name, {}) | options)
        model = transformers.AutoModelForCausalLM.from_config(config)
        if getattr(model.get_output_embeddings(), "bias", None) is not None:
            torch.nn.init.normal_(model.get_output_embeddings().bias)
        return model

    return make


def batch_of(torch, device="cpu"):
    with torch.device(device):
        ids, mask = (
            torch.randint(3, CLASSES, (3, 9)),
            torch.arange(9) < torch.tensor([[9], [4], [6]]),
        )
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def step(torch, model, batch):
    torch.manual_seed(1)  # For dropout.
    output = model(**batch)
    leaves = [each for each in model.parameters() if each.requires_grad]
    return output, torch.autograd.grad(
        output.loss, leaves, allow_unused=True, materialize_grads=True
    )


def assert_same_step(torch, patched, stock, batch, tolerance=1e-4):
    (ours, got), (theirs, expected) = (step(torch, each, batch) for each in (patched, stock))
    assert ours.logits is None
    assert ours.loss.item() == pytest.approx(theirs.loss.item(), rel=tolerance / 10)
    floor = 1e-2 * max(each.norm() for each in expected)
    for one, other in zip(got, expected, strict=True):
        assert (one - other).norm() <= tolerance * (other.norm() + floor)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("budget", [2000, 1 << 28])
def test_a_patched_model_has_the_stock_loss_and_gradients(torch, make, patch, device, name, budget):
    stock = make(name).to(device)
    patched = copy.deepcopy(stock)
    assert patch(patched, memory_budget=budget) is patched
    assert_same_step(torch, patched, stock, batch_of(torch, device))


def test_it_honours_the_arguments_of_the_loss(torch, make, patch):
    stock, batch = make(), batch_of(torch)
    patched = patch(copy.deepcopy(stock))
    for more in (
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": batch["labels"].flip(1).contiguous()},
        {"labels": batch["input_ids"], "ignore_index": int(batch["input_ids"][0, 3])},
        {"labels": batch["labels"][:, -4:], "logits_to_keep": 4},
    ):
        assert_same_step(torch, patched, stock, batch | more)
    tied, long = make("qwen3"), torch.randint(3, CLASSES, (2, 40))
    deferring = patch(copy.deepcopy(tied), memory_budget=2000)
    assert_same_step(torch, deferring, tied, {"input_ids": long, "labels": long})
    ours, theirs = (each(**batch, return_dict=False) for each in (patched, stock))
    assert (len(ours), ours[1]) == (len(theirs), None)


def test_autocast_checkpointing_and_compilation(torch, make, patch, device):
    stock, batch = make("gemma2").to(device), batch_of(torch, device)
    patched = patch(copy.deepcopy(stock))
    with torch.autocast(device, torch.bfloat16):
        assert_same_step(torch, patched, stock, batch, tolerance=5e-2)
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    assert_same_step(torch, compiled, stock, batch | {"use_cache": False})
    patched.gradient_checkpointing_enable()
    assert_same_step(torch, patched, stock, batch)


def test_compiling_does_not_walk_the_imported_modules(torch, make, patch, monkeypatch):
    """The compiler's own imports could change them meanwhile, which would stop it."""
    from torch._dynamo.variables.builder import VariableBuilder

    seen, wrap = [], VariableBuilder._wrap
    monkeypatch.setattr(VariableBuilder, "_wrap", lambda own, it: seen.append(it) or wrap(own, it))
    torch.compiler.reset()
    compiled = torch.compile(patch(make()), backend="eager", fullgraph=True)
    compiled(**batch_of(torch), use_cache=False)
    assert seen
    assert not any(each is sys.modules for each in seen)


def test_all_else_is_as_it_was(torch, make, patch, tmp_path):
    from hotloop.transformers import unpatch

    stock, batch = make().eval(), batch_of(torch)
    patched, ids = patch(patch(copy.deepcopy(stock))), batch["input_ids"]
    assert not patched.training
    assert torch.equal(patched(ids).logits, stock(ids).logits)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (patched, stock)))
    assert list(patched.state_dict()) == list(stock.state_dict())
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    patched.save_pretrained(tmp_path)
    assert type(stock).from_pretrained(tmp_path).config.architectures == ["LlamaForCausalLM"]
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same_step(torch, twin, stock, batch)
    assert unpatch(patched) is patched
    assert torch.equal(patched(**batch).logits, stock(**batch).logits)
    assert vars(patched).keys() == vars(stock).keys()


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.3, "lora_alpha": 10},
        {"target_modules": ["lm_head"], "lora_bias": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_adapters_train(torch, make, patch, device, options, patched_first):
    peft, models = pytest.importorskip("peft"), []
    for is_patched in (True, False):
        torch.manual_seed(0)
        model = make("phi").to(device)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, init_lora_weights=False, **options)
        model = peft.get_peft_model(patch(model) if is_patched and patched_first else model, config)
        models.append(patch(model) if is_patched and not patched_first else model)
    batch = batch_of(torch, device)
    assert_same_step(torch, *models, batch)
    with models[0].disable_adapter(), models[1].disable_adapter():
        torch.testing.assert_close(*(each(**batch).loss for each in models))


def test_each_sample_may_have_its_own_adapter(torch, make, patch):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["lm_head"], init_lora_weights=False
    )
    stock = peft.get_peft_model(make("granite"), config).eval()
    batch = batch_of(torch) | {"adapter_names": ["default", "__base__", "default"]}
    torch.testing.assert_close(patch(copy.deepcopy(stock))(**batch).loss, stock(**batch).loss)


@pytest.mark.parametrize(("budget", "error"), [(100, ValueError), ("1GB", TypeError)])
def test_a_bad_budget_is_not_blamed_on_the_model(make, patch, budget, error):
    with pytest.raises(error, match="memory_budget must"):
        patch(make(), memory_budget=budget)


def test_what_it_cannot_vouch_for_is_refused_by_name(torch, transformers, make, patch):
    class Shifted(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(self.model(input_ids)[0]) + torch.arange(CLASSES)
            return (self.loss_function(logits, labels, CLASSES),)

    hooked, other_head, other_loss = make(), make(), make()
    hooked.lm_head.register_forward_hook(lambda *given: 2 * given[2])
    other_head.lm_head = torch.nn.Sequential(other_head.lm_head, torch.nn.Tanh())
    other_loss.loss_function = lambda *_, **__: 0
    for model, words in (
        (Shifted(hooked.config), "Shifted: with labels, it applies arithmetic"),
        (hooked, "LlamaForCausalLM: its head has a hook"),
        (other_head, "its head is a Sequential"),
        (other_loss, "its loss_function is not the usual one"),
        (transformers.LlamaForSequenceClassification(hooked.config), "not a causal language model"),
        (torch.nn.Linear(2, 2), "Linear: it is not a model of transformers"),
    ):
        with pytest.raises(NotImplementedError, match=words):
            patch(model)
        assert "forward" not in vars(model)


def test_a_head_that_changes_after_the_patch_is_refused_when_it_is_called(torch, make, patch):
    peft, model = pytest.importorskip("peft"), patch(make())
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"], use_dora=True))
    with pytest.raises(NotImplementedError, match="DoRA"):
        model(**batch_of(torch))


def test_twenty_steps_of_trainer_on_distilgpt2(torch, transformers, patch, distilgpt2, tmp_path):
    pytest.importorskip("accelerate")
    stock = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2)
    # Its last two layers, with the real head, are enough to train.
    stock.transformer.h = stock.transformer.h[-2:]
    examples = []
    for prompt in torch.randint(1, 6, (40,)):
        ids = torch.randint(5000, (8,))
        examples.append(
            {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < prompt, -100)}
        )
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=20,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    histories = []
    for model in (patch(copy.deepcopy(stock), memory_budget=500_000), stock):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        losses = [each["loss"] for each in trainer.state.log_history[:20]]
        histories.append([*losses, trainer.evaluate(examples[:4])["eval_loss"]])
    assert histories[0] == pytest.approx(histories[1], rel=2e-4)
