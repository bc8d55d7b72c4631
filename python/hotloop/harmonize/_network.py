"""The networks that can judge style, described as five stages of steps.

The first stage keeps the picture's size, and each later one halves it, rounding up. Each ends at a
tap. Steps name their weights as timm and torchvision do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

STAGES = 5

_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Convolution:
    name: str
    norm: str | None = None  # The batch norm that follows it.


@dataclass(frozen=True)
class Residual:
    branch: tuple["Step", ...]
    shortcut: tuple["Step", ...]


# The two poolings take 2 by 2 cells.
Step: TypeAlias = Convolution | Residual | Literal["relu", "max", "mean"]
Stages: TypeAlias = tuple[tuple[Step, ...], ...]


def _vgg19() -> Stages:
    def layers(*indices: int) -> Iterator[Step]:
        for index in indices:
            yield from (Convolution(f"features.{index}"), "relu")

    return (
        (*layers(0),),
        (*layers(2), "max", *layers(5)),
        (*layers(7), "max", *layers(10)),
        (*layers(12, 14, 16), "max", *layers(19)),
        (*layers(21, 23, 25), "max", *layers(28)),
    )


def _resnet(blocks: tuple[int, int, int], *, bottleneck: bool) -> Stages:
    """Each stride of 2 becomes a stride of 1 and a mean, since it would print a grid."""

    def layer(number: int) -> Iterator[Step]:
        for index in range(blocks[number - 1]):
            block = f"layer{number}.{index}"
            branch: list[Step] = []
            for k in (1, 2, 3) if bottleneck else (1, 2):
                branch += [Convolution(f"{block}.conv{k}", f"{block}.bn{k}"), "relu"]
            shortcut: list[Step] = []
            if index == 0 and number > 1:
                branch.insert(-3, "mean")
                shortcut.append("mean")
            if index == 0 and (number > 1 or bottleneck):
                shortcut.append(Convolution(f"{block}.downsample.0", f"{block}.downsample.1"))
            yield from (Residual(tuple(branch[:-1]), tuple(shortcut)), "relu")

    return (
        (Convolution("conv1", "bn1"), "relu"),
        ("mean",),
        ("max", *layer(1)),
        (*layer(2),),
        (*layer(3),),
    )


ARCHITECTURES = {
    "VGG-19": _vgg19(),
    "ResNet-50": _resnet((3, 4, 6), bottleneck=True),
    "ResNet-18": _resnet((2, 2, 2), bottleneck=False),
}


def convolutions(steps: Sequence[Step]) -> Iterator[Convolution]:
    for step in steps:
        if isinstance(step, Convolution):
            yield step
        elif isinstance(step, Residual):
            yield from convolutions(step.branch + step.shortcut)


class Network:
    def __init__(
        self, stages: Stages, kernels: dict[str, tuple[Tensor, Tensor]], device: torch.device
    ) -> None:
        """`kernels` has each convolution's weight and bias, with its batch norm folded in."""
        self._stages = stages
        self._kernels = {
            name: (weight.to(device, memory_format=torch.channels_last), bias.to(device))
            for name, (weight, bias) in kernels.items()
        }
        self._mean, self._deviation = torch.tensor(
            [_IMAGENET_MEAN, _IMAGENET_DEVIATION], dtype=torch.float32, device=device
        ).view(2, 3, 1, 1)

    def taps(self, picture: Tensor, count: int = STAGES) -> list[Tensor]:
        """The first `count` maps, [C, H, W], of an RGB picture in [0, 1]."""
        x = ((picture - self._mean) / self._deviation)[None]
        x = x.contiguous(memory_format=torch.channels_last)
        maps = []
        for stage in self._stages[:count]:
            x = self._run(stage, x)
            # By way of [H, W, C], so that the gradient comes back with its channels last too.
            maps.append(x.permute(0, 2, 3, 1).squeeze(0).permute(2, 0, 1))
        return maps

    def _run(self, steps: Sequence[Step], x: Tensor) -> Tensor:
        for step in steps:
            match step:
                case Convolution(name):
                    weight, bias = self._kernels[name]
                    x = functional.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)
                case Residual(branch, shortcut):
                    x = self._run(branch, x) + self._run(shortcut, x)
                case "relu":
                    x = x.relu_()
                case "max":
                    x = functional.max_pool2d(x, 2, ceil_mode=True)
                case "mean":
                    x = functional.avg_pool2d(x, 2, ceil_mode=True)
        return x
