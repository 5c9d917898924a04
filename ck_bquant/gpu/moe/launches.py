"""The C++ source and the launch of the dispatch and combine kernels."""

import ctypes
import re
from dataclasses import dataclass, replace
from typing import Self

import torch

from ck_bquant.formats import FLOAT_DTYPES
from ck_bquant.gpu.cxx_types import scheme_type
from ck_bquant.gpu.launch import Launch, instance_in
from ck_bquant.gpu.quant.launches import Stack
from ck_bquant.gpu.quant.tiling import PIECE, Policy, whole_row_policy
from ck_bquant.packing import ceil_div
from ck_bquant.problem import Quantized, Strided
from ck_bquant.quantize_config import QuantizeConfig
from ck_bquant.scheme import Scheme

_MAX_TOP_K = 32  # each slot of a token has a lane of one wave
_MAX_EXPERTS = 4096  # their counts lie in shared memory
_BINS_STEP = 512
_SCRATCH_BYTES = 128
# With a token a block, the time is one thread's chain of instructions. With more, it goes into counting the ids.
_FOR_FEW_TOKENS, _FOR_MANY_TOKENS = QuantizeConfig(threads=128, pieces=1), QuantizeConfig(threads=512, pieces=2)
_IDS_IN_FLIGHT = 16
_COMBINE_THREADS = 64
ID_TYPES = {torch.int32: "int", torch.int64: "i64"}


class _Args(ctypes.Structure):
    """Field for field as include/ck_bquant/moe/args.hpp declares it."""

    _fields_ = (
        *((name, Stack) for name in ("x", "weights")),
        *((name, ctypes.c_void_p) for name in ("ids", "positions", "offsets", "rows", "scales", "out")),
        *((name, ctypes.c_int32) for name in ("tokens", "tokens_per_block")),
    )


@dataclass(frozen=True)
class Routing:
    """The sizes of one call."""

    tokens: int
    top_k: int
    experts: int
    columns: int

    def distinct_calls(self, multiprocessors: int) -> set[Self]:
        """Between them, these have the kernels of every call with at most this many tokens."""
        counts = (1, multiprocessors, multiprocessors + 1, self.tokens)
        return {replace(self, tokens=min(tokens, self.tokens)) for tokens in counts}

    def dispatch_policy(self, x: Strided, scheme: Scheme | None, multiprocessors: int) -> Policy | None:
        """None if the kernels cannot take these sizes."""
        config = _FOR_FEW_TOKENS if self.tokens <= multiprocessors else _FOR_MANY_TOKENS
        narrowest = max(scheme.block[1] if scheme else 1, _MAX_TOP_K * PIECE)
        # A lane holds its share of two tokens at a time.
        policy = whole_row_policy(self.columns, narrowest, 2 * x.dtype.itemsize, config)
        return policy if self.top_k <= _MAX_TOP_K and self.experts <= _MAX_EXPERTS else None

    def dispatch(
        self, x: Strided, id_dtype: torch.dtype, scheme: Scheme | None, rows: Strided | Quantized, multiprocessors: int
    ) -> Launch:
        """Takes the pointers of x, the ids, the positions, the offsets, the rows and their scales."""
        policy = self.dispatch_policy(x, scheme, multiprocessors)
        assert policy is not None
        out_type = rows.element.name if isinstance(rows, Quantized) else FLOAT_DTYPES[rows.dtype]
        ids_in_flight = 1 if self.tokens * self.top_k <= policy.threads else _IDS_IN_FLIGHT
        aligned = x.aligned and x.strides[1] == 1 and x.strides[0] % PIECE == 0 and self.columns % PIECE == 0
        parameters = (
            f"quant::Policy{{{policy.threads}, {policy.lanes}, {policy.pieces}}}",
            *(
                ids_in_flight,
                FLOAT_DTYPES[x.dtype],
                aligned,
                self.columns,
                ID_TYPES[id_dtype],
                self.experts,
                self.top_k,
            ),
            *(scheme_type(scheme), out_type),
        )
        counters = 2 * (self.experts // _BINS_STEP + 1) * _BINS_STEP + 2 * policy.threads
        share = ceil_div(self.tokens, multiprocessors)
        return _launch(
            "dispatch",
            parameters,
            _Args(x=_stack(x), tokens=self.tokens, tokens_per_block=share),
            ("x", "ids", "positions", "offsets", "rows", "scales"),
            blocks=ceil_div(self.tokens, share),
            threads=policy.threads,
            shared_bytes=_SCRATCH_BYTES + 4 * counters,
        )

    def combine(self, rows: Strided, weights: Strided, dtype: torch.dtype) -> Launch:
        """Takes the pointers of the rows, the positions, the weights and the result."""
        types = FLOAT_DTYPES[rows.dtype], FLOAT_DTYPES[dtype]
        return _launch(
            "combine",
            (_COMBINE_THREADS, self.columns, *types, FLOAT_DTYPES[weights.dtype], self.top_k),
            _Args(weights=_stack(weights)),
            ("rows", "positions", "weights", "out"),
            blocks=self.tokens * ceil_div(self.columns, _COMBINE_THREADS * PIECE),
            threads=_COMBINE_THREADS,
            shared_bytes=0,
        )


def _stack(matrix: Strided) -> Stack:
    return Stack(None, (0, *matrix.strides))


def _launch(
    header: str,
    parameters: tuple[object, ...],
    arguments: _Args,
    pointers: tuple[str, ...],
    *,
    blocks: int,
    threads: int,
    shared_bytes: int,
) -> Launch:
    listed = ", ".join(str(each).lower() if isinstance(each, bool) else str(each) for each in parameters)
    name = "_".join(("moe", header, *re.findall(r"\b[a-z\d]+\b(?!:)", listed)))
    kernel = f"{header.capitalize()}Kernel<{listed}>"
    return Launch(
        instance=instance_in("moe", header, name, kernel, threads=threads, shared_bytes=shared_bytes),
        blocks=blocks,
        threads=threads,
        cluster=1,
        shared_bytes=shared_bytes,
        arguments=bytes(arguments),
        pointer_offsets=tuple(getattr(_Args, role).offset for role in pointers),
    )
