"""Fine-tunes distilgpt2 on Python's own reference manual, with transformers' Trainer.

One line, the call to `patch`, makes the loss without ever holding the logits. The first half of
each example is a prompt, whose tokens are ignored and so cost the head nothing.

    pip install 'hotloop[transformers]' accelerate
    python fine_tune.py [cpu | cuda] [steps]
"""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
import transformers

from hotloop.transformers import patch

MODEL, LENGTH = "distilbert/distilgpt2", 48


def main(device: str = "cpu", steps: str = "6") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = patch(transformers.AutoModelForCausalLM.from_pretrained(MODEL))

    words = " ".join(topics["compound"].split())
    ids = torch.tensor(tokenizer(words, verbose=False).input_ids)
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    is_prompt = torch.arange(LENGTH) < LENGTH // 2
    examples = [{"input_ids": row, "labels": row.masked_fill(is_prompt, -100)} for row in rows]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            max_steps=int(steps),
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-4,
            save_strategy="no",
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=examples[8:], eval_dataset=examples[:8]
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    print(f"On held-out text, the loss went from {before:.2f} to {after:.2f} on {device}.")
    if not after < before:
        sys.exit("The model did not learn.")


if __name__ == "__main__":
    main(*sys.argv[1:])
