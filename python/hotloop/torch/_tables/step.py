"""The lookup as a node of autograd's graph, whose backward pass is the update."""

from typing import Any

import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call
from hotloop.rows._many_tables import named_betas
from hotloop.torch._common import Maybe, real_of, refuse_higher_derivatives, with_contiguous_rows


def _begin(
    module: Any, ids: Tensor, offsets: Tensor
) -> tuple[Call, list[_core.Array], _core.Array, _core.Array]:
    call = Call(module._operation, "ids", ids)
    bags = call.read_as("ids", ids, "index"), call.read_as("offsets", offsets, "index")
    return call, module._tables.views(call), *bags


def _reaches(anchor: Any) -> bool:
    """A pass that wants only some other tensors' gradients must not train the tables."""
    try:
        return bool(torch._C._will_engine_execute_node(anchor))
    except RuntimeError:  # The anchor is among the inputs of torch.autograd.grad.
        return True


class Step(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """`module` is an EmbeddingTables, and the first argument is its anchor."""

    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        weights: Maybe,
        module: Any,
        features: list[int],
        ids: Tensor,
        offsets: Tensor,
    ) -> Tensor:
        ctx.module, ctx.features = module, features
        ctx.save_for_backward(ids, offsets, weights)
        samples = max(offsets.numel() - 1, 0) // len(features)
        shape = samples, sum(module.shapes[each][1] for each in features)
        if ids.is_meta:
            return ids.new_empty(shape, dtype=module.output_dtype or module.weights[0].dtype)
        call, tables, listed, bounds = _begin(module, ids, offsets)
        out, view = call.empty(shape, call.dtype(module.output_dtype or tables[0].dtype))
        options = {"mode": module.mode, "weights": call.read_optional("weights", weights)}
        _core.bag_tables(tables, features, listed, bounds, view, options, call)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        module, (ids, offsets, weights) = ctx.module, ctx.saved_tensors
        refuse_higher_derivatives(module._operation, upstream)
        if ids.is_meta:
            return None, None if weights is None else torch.empty_like(weights), *[None] * 4
        call, tables, listed, bounds = _begin(module, ids, offsets)
        if (upstream.dtype == torch.float64) != (tables[0].dtype == "float64"):
            upstream = upstream.to(real_of(module.weights[0].dtype))
        above, for_weights = call.read("upstream", with_contiguous_rows(upstream)), None
        if ctx.needs_input_grad[1]:
            for_weights, view = call.empty(listed.shape, call.dtype(weights.dtype))
            _core.weights_gradient(tables, ctx.features, listed, bounds, above, view, {}, call)
        if ctx.needs_input_grad[0] and _reaches(ctx.next_functions[0][0]):
            options = {
                "mode": module.mode,
                "weights": call.read_optional("weights", weights),
                "optimizer": module._optimizer,
                "lr": module._lr,
                "eps": module.eps,
                **named_betas(call, module.betas),
                "grad_scale": module._grad_scale,
                "seed": module.seed,
            }
            states, step = module._states.views(call), call.read("step", module.step, True)
            _core.update_tables(
                tables, states, step, ctx.features, listed, bounds, above, options, call
            )
            module._tables.mark_changed(call)
        return None, for_weights, None, None, None, None
