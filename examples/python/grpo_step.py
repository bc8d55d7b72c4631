"""One step of GRPO on distilgpt2, which is rewarded for short words.

GRPO (Shao et al., "DeepSeekMath", 2024) samples a group of answers to one prompt, and makes those
that beat the group's mean reward more likely. It needs each sampled token's log-probability, and
`linear_log_probs` gives those, with the entropy, from the hidden states.

    pip install 'hotloop[transformers]'
    python grpo_step.py [cpu | cuda]
"""

import sys

import torch
import transformers

from hotloop.torch import LogProbs, linear_log_probs

MODEL, PROMPT = "distilbert/distilgpt2", "The best thing about the sea is"
ANSWERS, TOKENS, TEMPERATURE = 8, 12, 0.9
CLIP, ENTROPY_BONUS = 0.2, 0.01


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    texts = model.generate(
        **prompt,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        num_return_sequences=ANSWERS,
        min_new_tokens=TOKENS,
        max_new_tokens=TOKENS,
        pad_token_id=tokenizer.eos_token_id,
    )
    answers = texts[:, -TOKENS:]
    rewards = torch.tensor([-float(len(text)) for text in tokenizer.batch_decode(answers)])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).to(device)[:, None]

    def score() -> LogProbs:
        # A position's hidden state predicts the token after it.
        hidden = model.base_model(texts).last_hidden_state[:, -TOKENS - 1 : -1]
        head = model.get_output_embeddings().weight
        return linear_log_probs(hidden, head, answers, temperature=TEMPERATURE, entropy=True)

    with torch.no_grad():
        old = score().log_prob
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    log_prob, entropy, _ = score()
    assert entropy is not None
    ratio = (log_prob - old).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    (-(gain + ENTROPY_BONUS * entropy).mean()).backward()
    optimizer.step()

    with torch.no_grad():
        change = (score().log_prob - old).sum(1, keepdim=True)
    better, worse = change[advantages > 0].mean(), change[advantages < 0].mean()
    print(f"The policy's entropy was {entropy.mean():.2f} nats a token, on {device}.")
    print(
        f"Better answers' log-probabilities moved by {better:+.2f}, and the rest by {worse:+.2f}."
    )
    if not better > 0 > worse:
        sys.exit("The step did not favour the better answers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
