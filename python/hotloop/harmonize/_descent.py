"""Minimising a loss over the pixels of the loose mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotloop import lbfgs
from hotloop.harmonize._scene import Scene

_HISTORY = 20
# Rounds between looks at a GPU, each of which leaves it idle for a moment.
_BURST = 25


def descend(
    scene: Scene, loss: Callable[[Tensor], Tensor], rounds: int, report: Callable[[float], None]
) -> Tensor:
    """The best picture found in that many evaluations, starting from the plain paste."""
    start = scene.pasted.flatten(1)
    free = scene.loose.flatten().nonzero()[:, 0]

    def picture(x: Tensor) -> Tensor:
        return start.index_copy(1, free, x.view(3, -1)).view(scene.pasted.shape)

    solver = lbfgs.Solver(
        start[:, free].reshape(1, -1),
        history=_HISTORY,
        bounds=(0, 1),
        gtol=0,
        ftol=0,
        max_iter=rounds,
    )

    def advance() -> None:
        x = solver.ask().requires_grad_()
        # A sum over the pixels, not a mean, so that a step means the same at any size.
        value = loss(picture(x)) * len(free)
        (gradient,) = torch.autograd.grad(value, x)
        solver.tell(value.detach().view(1), gradient)

    advance()  # The start itself. This also loads the kernels, which a capture cannot.
    step, burst = (_captured(advance), _BURST) if start.is_cuda else (advance, 1)
    for done in range(0, rounds, burst):
        if solver.done:
            break
        report(done / rounds)
        for _ in range(min(burst, rounds - done)):
            step()
    result = solver.result()
    if not result.fun.isfinite().all():
        raise ValueError("the network's activations are not finite, so its weights are unusable")
    return picture(result.x)


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        work()
    replay: Callable[[], None] = graph.replay
    return replay
