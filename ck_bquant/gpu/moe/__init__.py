"""The GPU kernels behind `moe`."""

from ck_bquant.gpu.moe.layer import FusedLayer, prepare_layer

__all__ = ["FusedLayer", "prepare_layer"]
