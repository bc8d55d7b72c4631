"""Designs a heat sink in JAX, by differentiating through batched sparse solves.

A plate is heated all over, and cooled at a short stretch of one edge. Part of it may be made of a
good conductor, and the question is where. `vmap` designs for three budgets at once, so each step of
the search is one batch of solves and one of their adjoints, and `scan` runs the whole search.

    pip install 'hotloop[jax]' optax matplotlib
    python heat_sink.py [cpu | cuda]
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import scipy.sparse

import hotloop.jax

SIDE, STEPS, BUDGETS = 64, 150, (0.15, 0.3, 0.45)
CELLS = np.arange(SIDE**2).reshape(SIDE, SIDE)
# Each pair of neighbouring cells, and the cells that touch the cooler.
FIRST = np.concatenate([CELLS[:, :-1].ravel(), CELLS[:-1].ravel()])
SECOND = np.concatenate([CELLS[:, 1:].ravel(), CELLS[1:].ravel()])
COOLED = CELLS[-1, SIDE // 2 - 3 : SIDE // 2 + 3]

# The lower triangle has the diagonal and an entry for each pair. ORDER puts those in CSR's order.
_PLACES = np.concatenate([CELLS.ravel(), SECOND]), np.concatenate([CELLS.ravel(), FIRST])
_PATTERN = scipy.sparse.csr_array((np.arange(len(_PLACES[0])), _PLACES))
ORDER = _PATTERN.data


def matrix_values(conductivity: jax.Array) -> jax.Array:
    between = 2 / (1 / conductivity[FIRST] + 1 / conductivity[SECOND])
    diagonal = jnp.zeros(SIDE**2).at[FIRST].add(between).at[SECOND].add(between).at[COOLED].add(2)
    return jnp.concatenate([diagonal, -between])[ORDER]


def material(design: jax.Array, budget: jax.Array) -> jax.Array:
    """Each cell's share of conductor. Blurring keeps the branches wider than a cell."""
    taps = jnp.array([0.25, 0.5, 0.25])
    kernel = jnp.outer(taps, taps)
    blurred = jax.scipy.signal.convolve2d(jnp.pad(design, 1, "edge"), kernel, "valid")
    for _ in range(6):  # Newton's method shifts the design until it meets the budget.
        shares = jax.nn.sigmoid(blurred)
        blurred += ((budget - shares.mean()) / (shares * (1 - shares)).mean()).clip(-1, 1)
    return jax.nn.sigmoid(blurred)


def main(device: str = "cpu") -> None:
    jax.config.update("jax_default_device", jax.devices(device)[0])
    jax.config.update("jax_enable_x64", True)
    typical = matrix_values(jnp.ones(SIDE**2))
    plan = hotloop.sparse.analyze(
        _PATTERN.indptr, _PATTERN.indices, typical, kind="definite", triangle="lower"
    )

    def mean_temperature(design: jax.Array, budget: jax.Array) -> jax.Array:
        values = matrix_values(1e-3 + material(design, budget).ravel() ** 3)
        return hotloop.jax.sparse_solve(plan, values, jnp.full(SIDE**2, 1 / SIDE**2)).mean()

    def search(budget: jax.Array) -> tuple[jax.Array, jax.Array]:
        optimizer, start = optax.adam(0.3, b2=0.9), jnp.zeros((SIDE, SIDE))

        def step(carried: Any, _: None) -> tuple[Any, jax.Array]:
            design, state = carried
            value, gradient = jax.value_and_grad(mean_temperature)(design, budget)
            update, state = optimizer.update(gradient, state)
            return (design + update, state), value

        (design, _), values = jax.lax.scan(step, (start, optimizer.init(start)), length=STEPS)
        return material(design, budget), values

    plates, temperatures = jax.jit(jax.vmap(search))(jnp.array(BUDGETS))
    gains = temperatures[:, 0] / temperatures[:, -1]

    figure, panels = plt.subplots(1, len(BUDGETS), figsize=(9, 3.4), layout="constrained")
    for panel, plate, gain in zip(panels, plates, gains, strict=True):
        panel.imshow(plate, cmap="copper", vmin=0, vmax=1)
        panel.set_title(f"{plate.mean():.0%} conductor: {gain:.1f} times cooler", fontsize=11)
        panel.set_axis_off()
    figure.savefig("heat_sink.png", dpi=100)
    print(f"The designs are {gains.round(1)} times cooler than even plates, on {device}.")
    if not (gains > 2).all():
        sys.exit("The search did not improve the plates.")


if __name__ == "__main__":
    main(*sys.argv[1:])
