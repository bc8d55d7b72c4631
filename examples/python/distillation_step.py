"""One step of distilling distilgpt2 into a new model that is a sixth as wide.

The student learns the teacher's whole distribution for each token. `linear_divergence` compares the
two from their hidden states and heads, and holds neither model's logits.

    pip install 'hotloop[transformers]'
    python distillation_step.py [cpu | cuda]
"""

import sys

import torch
import transformers

from hotloop.torch import linear_divergence

MODEL, TEMPERATURE = "distilbert/distilgpt2", 2.0
TEXTS = [
    "The ferry leaves at nine, and the last one comes back at dusk.",
    "It rained, so we stayed in.",
]


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    teacher = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2)
    student = transformers.GPT2LMHeadModel(config).to(device).eval()
    with torch.no_grad():
        taught = teacher.base_model(**batch).last_hidden_state

    def divergence() -> torch.Tensor:
        return linear_divergence(
            student.base_model(**batch).last_hidden_state,
            student.lm_head.weight,
            taught,
            teacher.lm_head.weight,
            temperature=TEMPERATURE,
            mask=batch.attention_mask,
        )

    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
    before = divergence()
    # The usual factor, which keeps the gradient's size as the temperature changes, is the caller's.
    (TEMPERATURE**2 * before).backward()
    optimizer.step()
    with torch.no_grad():
        after = divergence()

    print(f"KL(teacher || student) went from {before:.3f} to {after:.3f} nats, on {device}.")
    if not after < before:
        sys.exit("The student did not move towards the teacher.")


if __name__ == "__main__":
    main(*sys.argv[1:])
