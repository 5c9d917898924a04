"""Compiles the kernels of all layers side by side, before the first request, and says how far it has come."""

import time
from collections.abc import Mapping

import torch
from vllm.logger import init_logger

from ck_bquant.nn.warmup import plans_for
from ck_bquant.ops.backends import backend_for
from ck_bquant.ops.eager.ahead import keep_ahead

logger = init_logger("vllm.ck_bquant")  # vLLM shows only the loggers below its own

_REPORTS = 5


def warm_up(by_top_k: Mapping[int | None, torch.nn.Module], max_tokens: int) -> None:
    """`by_top_k` has the linear layers under None."""
    start = time.perf_counter()

    def report(ready: int, count: int) -> None:
        if ready * _REPORTS // count > (ready - 1) * _REPORTS // count:
            logger.info("ck_bquant has %d of %d kernels after %.1f s", ready, count, time.perf_counter() - start)

    logger.info("ck_bquant is preparing its kernels for 1 to %d tokens", max_tokens)
    found = [plans_for(layers, max_tokens, top_k) for top_k, layers in by_top_k.items()]
    for device in {device for plans in found for device in plans}:
        backend_for(device).load((plan for plans in found for plan in plans.get(device, ())), report)
    keep_ahead(max_tokens)  # the fused GEMMs and norms, which vLLM's first trial run calls
