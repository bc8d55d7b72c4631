"""Everything that takes a softmax of rows of logits."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypedDict, Unpack

from hotloop import _core
from hotloop._arrays import Array, Call, Described, Output, Shape, real_of


class CommonOptions(TypedDict, total=False):
    """All but the class weights, which a linear layer's loss calls by another name."""

    reduction: Literal["mean", "sum", "none"]
    """By default "mean", which is 0 if no row counts, where PyTorch gives NaN."""
    ignore_index: int
    """By default -100. Such a row has loss 0 and gradient 0, even if it holds NaN."""
    label_smoothing: float
    logit_scale: float
    """Multiplies the logits before anything else: one over a temperature. By default 1."""
    softcap: float | None
    """c: the logits z first become c tanh(z / c)."""
    z_loss: float
    """b: adds b logsumexp(z)^2 for each counted token, which class weights do not scale."""
    token_weight: Array | None
    """[...]: multiplies each token's whole loss, and not the mean's divisor."""
    denominator: float | Array | None
    """Replaces the mean's divisor, as for gradient accumulation; 0 gives 0. It may be on a GPU."""


class Options(CommonOptions, total=False):
    """Those that `torch.nn.functional.cross_entropy` has too mean the same."""

    weight: Array | None
    """[V], for each class."""


def loss_output(tokens: Shape, logits_dtype: str, options: Mapping[str, object]) -> Output:
    return tokens if options.get("reduction") == "none" else (), real_of(logits_dtype)


def cross_entropy(logits: Array, targets: Array, **options: Unpack[Options]) -> Array:
    """The loss alone, from one read of the logits."""
    call = Call("loss.cross_entropy", "logits", logits)
    loss, view = call.empty(*loss_output(call.first.shape[:-1], call.first.dtype, options))
    _core.cross_entropy(call.first, targets, view, options, call)
    return loss


def cross_entropy_with_grad(
    logits: Array,
    targets: Array,
    *,
    out: Array | None = None,
    scale: float | Array = 1.0,
    **options: Unpack[Options],
) -> tuple[Array, Array]:
    """The loss, and scale * dloss/dlogits in the type of the logits, each entry rounded once.

    `out=logits` overwrites the logits with the gradient. `scale` may be a scalar on the GPU.
    """
    return with_grad(logits, targets, out, scale, options)


def with_grad(
    logits: Array,
    targets: Array,
    out: Array | None,
    scale: float | Array,
    options: Options,
    *,
    written: Array | None = None,
    disposable: bool = False,
) -> tuple[Array, Array]:
    """`written` is the loss, from an earlier call that left in `out` the gradient for a scale of 1.

    If `disposable`, a bad target's row becomes NaN on a GPU even when `out` is the logits.
    """
    call = Call("loss.cross_entropy_with_grad", "logits", logits)
    rows, again = call.first, written is not None
    loss, loss_view = call.output(written, loss_output(rows.shape[:-1], rows.dtype, options))
    gradient, view = call.like_first(out)
    for_gradient = {"scale": scale, "written_for_unit_scale": again, "disposable": disposable}
    _core.cross_entropy_with_grad(rows, targets, loss_view, view, options, for_gradient, call)
    call.changed(out)
    return loss, gradient


def mean_divisor(
    targets: Array, classes: int, *, ignore_index: int = -100, weight: Array | None = None
) -> Array:
    """What the mean divides by, as a float64 scalar: the counted targets, or their class weights.

    Its sum over the parts of a batch is each part's `denominator`.
    """
    call = Call("loss.mean_divisor", "targets", targets)
    divisor, view = call.empty((), "float64")
    indices, count = call.read_as("targets", targets, "index"), call.integer("classes", classes, 64)
    _core.mean_divisor(indices, count, view, {"ignore_index": ignore_index, "weight": weight}, call)
    return divisor


class TokenStats(NamedTuple):
    log_prob: Array  # Of the target; 0 if that is ignored.
    logsumexp: Array
    entropy: Array
    argmax: Array  # int64: the first greatest logit, or the first NaN.


def token_stats_outputs(logits: Described) -> list[Output]:
    real = real_of(logits.dtype)
    return [(logits.shape[:-1], dtype) for dtype in (real, real, real, "int64")]


def token_stats(logits: Array, targets: Array, *, ignore_index: int = -100) -> TokenStats:
    """Four numbers for each row, from one read of the logits."""
    call = Call("loss.token_stats", "logits", logits)
    arrays, views = call.outputs(token_stats_outputs(call.first))
    ignored = call.integer("ignore_index", ignore_index, bits=64)
    _core.token_stats(call.first, call.read_as("targets", targets, "index"), views, ignored, call)
    return TokenStats(*arrays)


def log_softmax_nll(
    logits: Array, targets: Array, *, out: Array | None = None
) -> tuple[Array, Array]:
    """The mean loss, and the log-probabilities in the type of the logits. No target is ignored."""
    call = Call("loss.log_softmax_nll", "logits", logits)
    loss, loss_view = call.empty((), real_of(call.first.dtype))
    log_probs, view = call.like_first(out)
    _core.log_softmax_nll(
        call.first, call.read_as("targets", targets, "index"), loss_view, view, call
    )
    call.changed(out)
    return loss, log_probs


def nll_backward(
    log_probs: Array, targets: Array, scale: float | Array, *, out: Array | None = None
) -> Array:
    """scale * (exp(log_probs) - onehot(targets)), with no division by the number of rows."""
    call = Call("loss.nll_backward", "log_probs", log_probs)
    gradient, view = call.like_first(out)
    _core.nll_backward(call.first, call.read_as("targets", targets, "index"), view, scale, call)
    call.changed(out)
    return gradient
