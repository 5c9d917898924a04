"""ck_bquant::gather_columns. Between two of our kernels, one of torch's would end their dependent launch."""

from typing import Any

import torch

from ck_bquant.ops.eager import gather as eager
from ck_bquant.ops.tracing.library import define


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
    (order,) = ctx.saved_tensors
    columns = torch.arange(order.shape[0], dtype=order.dtype, device=order.device)
    return gather_columns(grad, torch.zeros_like(columns).scatter(0, order.long(), columns)), None


gather_columns = define(
    "gather_columns(Tensor x, Tensor order) -> Tensor", eager.gather_columns, lambda x, order: x.new_empty(x.shape)
)
torch.library.register_autograd(
    gather_columns, _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1])
)
