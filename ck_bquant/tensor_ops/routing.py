"""Sorts tokens by expert and adds up their results, in torch ops that are differentiable and never wait."""

import torch

from ck_bquant.tensor_ops.groups import group_of_each_row


def local_ids(ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    """An id outside the map becomes -1."""
    if expert_map is None:
        return ids
    is_outside = _is_idle(ids, expert_map.shape[0])
    return expert_map[ids.masked_fill(is_outside, 0)].masked_fill(is_outside, -1)


def sorted_rows(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, experts: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A row for each slot, times any weight; each slot's row; and each expert's end row.

    Slots that name no expert get zeros, last.
    """
    sorted_ids, slots = ids.masked_fill(_is_idle(ids, experts), experts).flatten().sort(stable=True)
    every_id = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
    is_idle = (sorted_ids == experts)[:, None]
    rows = x.index_select(0, slots // max(ids.shape[1], 1)).masked_fill_(is_idle, 0)
    if weights is not None:
        rows = (rows * weights.flatten()[slots, None].float().masked_fill(is_idle, 0)).to(x.dtype)
    return rows, slots.argsort().view(ids.shape), offsets


def scales_of_rows(scales: torch.Tensor, offsets: torch.Tensor, rows: int) -> torch.Tensor:
    """[rows, 1], from one scale or one for each expert."""
    owners = group_of_each_row(offsets, rows).clamp(max=offsets.shape[0] - 1)
    return scales.detach().expand(offsets.shape)[owners, None]


def weighted_sums(
    rows: torch.Tensor, positions: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, experts: int
) -> torch.Tensor:
    """For each token, in fp32."""
    factors = torch.where(
        _is_idle(ids, experts), 0, rows.new_ones((), dtype=torch.float32) if weights is None else weights.float()
    )
    sums = rows.new_zeros((ids.shape[0], rows.shape[1]), dtype=torch.float32)
    for slot in range(ids.shape[1]):
        sums.addcmul_(rows.index_select(0, positions[:, slot]), factors[:, slot, None])
    return sums


def _is_idle(ids: torch.Tensor, experts: int) -> torch.Tensor:
    return (ids < 0) | (ids >= experts)
