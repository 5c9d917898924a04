"""Quantized layers and GEMMs over several devices, on torch.distributed."""

from ck_bquant.parallel.experts import ExpertParallel
from ck_bquant.parallel.linear import ColwiseParallel, RowwiseParallel
from ck_bquant.parallel.overlap import all_gather_gemm, gemm_reduce_scatter

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel", "all_gather_gemm", "gemm_reduce_scatter"]
