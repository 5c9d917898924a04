"""Expert-parallel QuantExperts: tokens travel to the ranks that hold their experts, and back."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.nn.experts import QuantExperts
from ck_bquant.parallel.shards import RanksPart, bounds, check_layer, keep_rows, keep_shard
from ck_bquant.plan.experts import INPUT_SCALES


class ExpertParallel(ParallelStyle):
    """For `parallelize_module`. Each rank keeps a run of the experts, and calls the layer with its own tokens."""

    def _apply(self, module: torch.nn.Module, device_mesh: DeviceMesh) -> torch.nn.Module:
        check_layer(module, QuantExperts)
        layer = cast(_ExpertShard, module)
        if layer.expert_map is not None:
            raise ValueError("module has an expert_map; expected all of a layer's experts, in the order of their ids")
        count, ranks = layer.num_experts, device_mesh.size()
        if ceil_div(count, ranks) * (ranks - 1) >= count:
            raise ValueError(
                f"{count} experts in equal runs leave one of {ranks} ranks with none; expected fewer ranks"
            )
        keep_shard(layer, -3, count, device_mesh, self.src_data_rank)
        for name in ("gate_up_bias", "down_bias"):
            keep_rows(layer, name, device_mesh)
        for name in INPUT_SCALES:
            if (scales := getattr(layer, name)) is not None and scales.numel() > 1:
                setattr(layer, name, scales[slice(*bounds(count, device_mesh))].clone())
        layer.__class__, layer.mesh = _ExpertShard, device_mesh
        return layer


class _ExpertShard(RanksPart, QuantExperts):
    """`num_experts` is that of the whole layer, and the weights are this rank's."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        self.description.check_call(hidden_states, top_k_index, top_k_weights)
        tokens, group, ranks = hidden_states.shape[:-1].numel(), self.mesh.get_group(), self.mesh.size()
        x, ids, weights = (each.reshape(tokens, each.shape[-1]) for each in (hidden_states, top_k_index, top_k_weights))

        # A token goes to a rank once, however many of its experts are there.
        owners = (ids // ceil_div(self.num_experts, ranks)).masked_fill(ids >= self.num_experts, -1)
        goes_to = (owners == torch.arange(ranks, device=ids.device)[:, None, None]).any(-1)
        counts = goes_to.sum(1).repeat(2, 1)
        dist.all_to_all_single(counts[1], counts[0], group=group)
        sent, received = counts.tolist()  # the one wait for the device: all-to-all takes its sizes from the host
        order = torch.nonzero_static(goes_to, size=sum(sent))[:, 1]

        their_x, their_ids, their_weights = (
            _exchange(each[order], sent, received, group) for each in (x, ids, weights)
        )
        results = super().forward(their_x, their_ids - bounds(self.num_experts, self.mesh)[0], their_weights)
        results = _exchange(results, received, sent, group)

        # No token repeats within one rank's rows, so the sums are the same on every run.
        sums = x.new_zeros(x.shape, dtype=torch.float32)
        for rows, values in zip(order.split(sent), results.float().split(sent), strict=True):
            sums.index_add_(0, rows, values)
        return sums.to(results.dtype).view(hidden_states.shape)


class _Exchange(torch.autograd.Function):
    """All-to-all over runs of rows."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty((sum(received), rows.shape[1]))
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return _exchange(grad, *ctx.way_back), None, None, None


_exchange: Any = _Exchange.apply
