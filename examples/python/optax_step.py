"""Trains a small next-word model in JAX, with the whole step under one `jit`.

A context is a bag of the last few words. `bag` pools their embeddings, `cross_entropy` scores the
prediction, and optax takes the gradients of both.

    pip install 'hotloop[jax]' optax
    python optax_step.py [cpu | cuda]
"""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hotloop.jax

WORDS, WIDTH, CONTEXT, BATCH, STEPS = 500, 64, 3, 512, 300
OPTIMIZER = optax.adamw(2e-2)


def loss(weights: dict[str, jax.Array], contexts: jax.Array, targets: jax.Array) -> jax.Array:
    # A word has a row for each place in the context, so that the bag keeps their order.
    ids = (contexts + WORDS * jnp.arange(CONTEXT)).ravel()
    hidden = hotloop.jax.bag(weights["table"], ids, jnp.arange(0, len(ids) + 1, CONTEXT))
    return hotloop.jax.cross_entropy(hidden @ weights["head"], targets, z_loss=1e-4)


@partial(jax.jit, donate_argnums=(0, 1))
def step(weights: Any, state: Any, *batch: jax.Array) -> tuple[Any, Any, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, *batch)
    updates, state = OPTIMIZER.update(gradients, state, weights)
    return optax.apply_updates(weights, updates), state, value


def main(device: str = "cpu") -> None:
    jax.config.update("jax_default_device", jax.devices(device)[0])
    random = np.random.default_rng(0)
    follower = random.permutation(WORDS)  # The rule to learn, from the context's first word.
    shapes = {"table": (CONTEXT * WORDS, WIDTH), "head": (WIDTH, WORDS)}
    weights = {name: jnp.asarray(random.normal(0, 0.05, shape)) for name, shape in shapes.items()}
    state, losses = OPTIMIZER.init(weights), []
    for _ in range(STEPS):
        contexts = random.integers(WORDS, size=(BATCH, CONTEXT))
        weights, state, value = step(weights, state, contexts, follower[contexts[:, 0]])
        losses.append(value)

    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.3f} in {STEPS} steps, on {device}.")
    hotloop.synchronize()  # On a GPU, this would report a bad id.
    if not losses[-1] < 0.1:
        sys.exit("The model did not learn the rule.")


if __name__ == "__main__":
    main(*sys.argv[1:])
