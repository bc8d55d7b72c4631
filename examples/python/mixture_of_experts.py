"""Trains a small mixture-of-experts language model on Python's own help text.

It needs PyTorch 2.10 or later, for the grouped product.

The model predicts each byte from the eight before it. `router_loss` picks two experts for each
token and keeps them evenly used. `dispatch` sends the tokens to them, a grouped product runs
them, and `combine` mixes their outputs. `linear_cross_entropy` is the last layer and the loss.

    python mixture_of_experts.py [cpu|cuda]
"""

import pydoc_data.topics
import sys
import time

import torch
from torch.nn.functional import embedding, gelu, grouped_mm, rms_norm

import hotloop.torch

CONTEXT, WIDTH, EXPERTS, CHOSEN = 8, 96, 8, 2
STEPS, BATCH = 300, 512

Parameters = dict[str, torch.Tensor]


def new_parameters() -> Parameters:
    shapes = {
        "bytes": (256, WIDTH // CONTEXT),
        "router": (WIDTH, EXPERTS),
        "up": (EXPERTS, WIDTH, WIDTH),
        "down": (EXPERTS, WIDTH, WIDTH),
        "head": (256, WIDTH),
    }
    return {
        name: (torch.randn(shape) / WIDTH**0.5).requires_grad_() for name, shape in shapes.items()
    }


def losses(p: Parameters, windows: torch.Tensor) -> tuple[torch.Tensor, hotloop.torch.Routing]:
    x = rms_norm(embedding(windows[:, :-1], p["bytes"]).flatten(1), [WIDTH])
    routing = hotloop.torch.router_loss(x @ p["router"], CHOSEN, alpha=0.02, z_loss=1e-3)
    sent = hotloop.torch.dispatch(x, routing.experts, EXPERTS)
    inner = gelu(grouped_mm(sent.rows.bfloat16(), p["up"].bfloat16(), offs=sent.offsets[1:]))
    outputs = grouped_mm(inner, p["down"].bfloat16(), offs=sent.offsets[1:])
    mixed = x + hotloop.torch.combine(outputs, sent, routing.gates)
    return hotloop.torch.linear_cross_entropy(mixed, p["head"], windows[:, -1]), routing


def main(device: str) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        text = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode()))
        windows = text.unfold(0, CONTEXT + 1, 1)
        training, held_out = windows[:-20_000], windows[-20_000 + CONTEXT :]
        p = new_parameters()
        optimizer = torch.optim.Adam(p.values(), 5e-3)

        start = time.perf_counter()
        for _ in range(STEPS):
            loss, routing = losses(p, training[torch.randint(len(training), (BATCH,))])
            optimizer.zero_grad()
            (loss + routing.loss).backward()
            optimizer.step()
        hotloop.synchronize()
        seconds = time.perf_counter() - start

    with torch.no_grad():
        loss, routing = losses(p, held_out)
    shares = routing.experts.flatten().bincount(minlength=EXPERTS) / routing.experts.numel()
    unigram = torch.special.entr(held_out[:, -1].bincount() / len(held_out)).sum()
    print(f"{STEPS} steps of {BATCH} tokens in {seconds:.1f} s on {device}")
    print(f"The held-out loss is {loss:.2f}, where counting bytes gives {unigram:.2f}")
    print(f"Each expert has {shares.min():.0%} to {shares.max():.0%} of the work")
    assert loss < 0.7 * unigram
    assert shares.min() > 0.5 / EXPERTS


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
