"""The three losses that go from hidden states and a linear layer, without holding its logits."""

from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from hotloop import loss
from hotloop.loss._cross_entropy import CommonOptions
from hotloop.torch._common import Maybe
from hotloop.torch._head import whole
from hotloop.torch._head.arguments import (
    as_budget,
    as_layer,
    as_targets,
    counted_places,
    is_wide,
    may_skip,
    per_token,
    require_like,
    spread_out,
)
from hotloop.torch._head.autograd import is_eager, run_with_weight_last
from hotloop.torch._head.divergence import Divergence
from hotloop.torch._head.operators import define_objective
from hotloop.torch._head.products import Layer
from hotloop.torch._head.targets import Targets, is_ignored, suits_fused_product
from hotloop.torch._loss_options import SCHEMA, as_operands, as_options
from hotloop.torch._operator import define_former

DEFAULT_BUDGET = 512 << 20

_of_targets = define_objective("linear_loss", Targets)
_of_teacher = define_objective("linear_divergence", Divergence)


class Tokens(NamedTuple):
    """The arguments of a loss with targets, for the tokens that it will work on."""

    layer: Layer
    targets: Tensor
    operands: tuple[Any, ...]
    places: Maybe
    """Where they are among all the tokens, unless they are all."""
    is_plain: bool


def tokens_of(
    operation: str,
    given: Layer,
    targets: Tensor,
    options: dict[str, Any],
    skip_ignored: bool,
    classes: int | None = None,
) -> Tokens:
    """`classes` is for a layer that has only some of them, whose ranks must all skip or none."""
    layer = as_layer(operation, *given)
    targets = as_targets(operation, targets, given.hidden)
    operands: tuple[Any, ...] = ()
    if options:
        count = layer.weight.shape[0] if classes is None else classes
        require_like(operation, "class_weight", options.get("weight"), (count,), layer.hidden)
        weights = per_token(operation, "token_weight", options.get("token_weight"), given.hidden)
        operands = as_operands(operation, layer.hidden, {**options, "token_weight": weights})
        _check_denominator(operation, operands[2], options.get("reduction", "mean"))
    is_plain = is_eager(*layer, targets, *operands)
    if not (is_plain and (skip_ignored or classes is None) and may_skip(skip_ignored, layer)):
        return Tokens(layer, targets, operands, None, is_plain)
    ignore_index = options.get("ignore_index", -100)
    # This reports a bad target by its place among all of them.
    loss.mean_divisor(targets, classes or len(layer.weight), ignore_index=ignore_index)
    if (places := counted_places(~is_ignored(targets, ignore_index))) is not None:
        layer, targets = (
            layer._replace(hidden=layer.hidden.index_select(0, places)),
            targets[places],
        )
        if operands and operands[1] is not None:
            operands = operands[0], operands[1][places], *operands[2:]
    return Tokens(layer, targets, operands, places, is_plain)


def _check_denominator(operation: str, denominator: Maybe, reduction: str) -> None:
    if denominator is None:
        return
    if reduction != "mean":
        raise ValueError(f"{operation}: denominator needs the reduction 'mean'")
    if denominator.numel() != 1 or denominator.is_complex():
        raise ValueError(
            f"{operation}: denominator must be one real number, got {denominator.dtype} of shape "
            f"{list(denominator.shape)}"
        )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Maybe = None,
    memory_budget: int = DEFAULT_BUDGET,
    *,
    class_weight: Maybe = None,
    logits_dtype: torch.dtype | None = None,
    skip_ignored: bool = False,
    defer_weight: bool = False,
    **options: Unpack[CommonOptions],
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), targets)`, in `memory_budget` bytes.

    `hidden` is [..., H] and `weight` is [V, H]. The logits have their type, or with
    `logits_dtype=torch.float32` are not rounded to it. With `skip_ignored`, ignored tokens cost
    nothing on a GPU, but the call waits for the device to count them. With `defer_weight`, the
    weight's gradient is made last in the backward pass, and until then takes no memory.
    """
    operation = "torch.linear_cross_entropy"
    named: Any = options if class_weight is None else {**options, "weight": class_weight}
    layer, classes, operands, places, is_plain = tokens_of(
        operation, Layer(hidden, weight, bias), targets, named, skip_ignored
    )
    wide, budget = is_wide(operation, logits_dtype, layer), as_budget(operation, memory_budget)
    is_reduced = options.get("reduction") != "none"
    own = classes, wide, False, False, *operands
    if is_plain and not wide and _suits_whole_rows(operation, layer, budget, options):
        value = whole.cross_entropy(*layer, classes, operands)
    elif is_plain and defer_weight and _is_worth_deferring(layer, budget):
        value = run_with_weight_last(Targets, layer, budget, *own)
    else:
        value = _of_targets(layer, budget, is_reduced, *own)[0]
    return value if is_reduced else spread_out(value, places, targets.shape)


def _suits_whole_rows(operation: str, layer: Layer, budget: int, options: CommonOptions) -> bool:
    may_fuse = suits_fused_product(operation, layer, options)
    return whole.suits(layer, layer.hidden.element_size(), budget, may_fuse=may_fuse)


def _is_worth_deferring(layer: Layer, budget: int) -> bool:
    """Deferring makes every logit twice. So it is not done if all of them could be kept."""
    hidden, weight, _ = layer
    all_fit = len(hidden) * len(weight) * hidden.element_size() <= budget + weight.nbytes
    return bool(torch.is_grad_enabled() and weight.requires_grad and not all_fit)


class LogProbs(NamedTuple):
    """Each has the shape of the targets, and is 0 for an ignored one."""

    log_prob: Tensor
    entropy: Maybe
    """Of the whole distribution, in nats. None unless it was asked for."""
    is_top: Tensor
    """Boolean: no class has a greater logit than the target."""


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Maybe = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    memory_budget: int = DEFAULT_BUDGET,
    logits_dtype: torch.dtype | None = torch.float32,
    skip_ignored: bool = False,
) -> LogProbs:
    """Each target's log-probability, and if asked the entropy, both with gradients.

    The logits are `softcap(logit_scale * linear(hidden, weight, bias)) / temperature`. The other
    arguments are as for `linear_cross_entropy`, but by default the logits are not rounded.
    """
    operation = "torch.linear_log_probs"
    if isinstance(temperature, Tensor) or not 1e-6 <= temperature <= 1e6:
        raise ValueError(
            f"{operation}: temperature must be a number from 1e-6 to 1e6, got {temperature}"
        )
    # Dividing after the cap is the same as dividing both the scale and the cap.
    options = {
        "reduction": "none",
        "ignore_index": ignore_index,
        "logit_scale": logit_scale / temperature,
        "softcap": None if softcap is None else softcap / temperature,
    }
    layer, classes, operands, places, _ = tokens_of(
        operation, Layer(hidden, weight, bias), targets, options, skip_ignored
    )
    flags = is_wide(operation, logits_dtype, layer), True, bool(entropy)
    losses, entropies, is_top = _of_targets(
        layer, as_budget(operation, memory_budget), False, classes, *flags, *operands
    )
    return LogProbs(
        spread_out(0 - losses, places, targets.shape),  # Negation would give -0.
        spread_out(entropies, places, targets.shape) if entropy else None,
        spread_out(is_top, places, targets.shape),
    )


def linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Maybe = None,
    denominator: float | Tensor | None = None,
    memory_budget: int = DEFAULT_BUDGET,
    student_bias: Maybe = None,
    teacher_bias: Maybe = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    logits_dtype: torch.dtype | None = None,
    skip_ignored: bool = False,
) -> Tensor:
    """The mean divergence of a student's softmax from a teacher's, over the tokens in `mask`.

    A `beta` of 0 gives KL(teacher || student), 1 gives the reverse, and one between them gives the
    generalised Jensen-Shannon divergence. There is no factor of the temperature's square. The two
    sides have the same tokens and classes, and may differ in width. The teacher gets no gradient.
    """
    operation = "torch.linear_divergence"
    student = as_layer(operation, student_hidden, student_weight, student_bias, "student_")
    teacher = as_layer(operation, teacher_hidden, teacher_weight, teacher_bias, "teacher_")
    teacher = Layer(*(None if each is None else each.detach() for each in teacher))
    for name, tensor, shape in (
        ("teacher_hidden", teacher_hidden, (*student_hidden.shape[:-1], teacher_hidden.shape[-1])),
        ("teacher_weight", teacher_weight, (student_weight.shape[0], teacher_weight.shape[1])),
    ):
        require_like(operation, name, tensor, shape, student_hidden)
    if (mask := per_token(operation, "mask", mask, student_hidden)) is not None:
        if mask.is_floating_point() or mask.is_complex():
            raise TypeError(f"{operation}: mask must be boolean or integers, got {mask.dtype}")
        mask = mask.bool()
    divisor = None
    if denominator is not None:
        divisor = as_operands(operation, student.hidden, {"denominator": denominator})[2]
        _check_denominator(operation, divisor, "mean")
    if mask is not None and is_eager(*student, *teacher, mask) and may_skip(skip_ignored, student):
        if (places := counted_places(mask)) is not None:
            student, teacher = (
                each._replace(hidden=each.hidden.index_select(0, places))
                for each in (student, teacher)
            )
        mask = None
    shaping = student_logit_scale, student_softcap, teacher_logit_scale, teacher_softcap
    own = *teacher, mask, divisor, is_wide(operation, logits_dtype, student), beta, temperature
    return _of_teacher(student, as_budget(operation, memory_budget), True, *own, *shaping)[0]


def _former(hidden: Tensor, weight: Tensor, bias: Maybe, targets: Tensor, *rest: Any) -> Any:
    """A program uses only the first output. The others were for the backward pass."""
    _, _, budget, *operands = rest
    options: Any = as_options(*operands)
    class_weight = options.pop("weight", None)
    value = linear_cross_entropy(
        hidden, weight, targets, bias, budget, class_weight=class_weight, **options
    )
    return value, *(value.new_empty(0) for _ in range(3))


define_former(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, "
    f"Tensor? scale, bool[] wanted, SymInt budget, {SCHEMA.replace(' weight', ' class_weight')})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _former,
)
