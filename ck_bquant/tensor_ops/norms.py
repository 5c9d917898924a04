"""RMSNorm in torch ops."""

import torch


def rms_norm_in_torch(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    values = x.float()
    normed = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()
    return normed.to(x.dtype).contiguous()
