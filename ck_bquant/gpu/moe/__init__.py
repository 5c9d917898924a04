"""The GPU kernels behind `moe`."""

from ck_bquant.gpu.moe.layer import prepare_layer, warm_layer

__all__ = ["prepare_layer", "warm_layer"]
