"""The arguments of the schedulers in include/ck_bquant/gemm/scheduler.hpp."""

import ctypes
from dataclasses import dataclass
from typing import Self

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.formats.descriptions import Array
from ck_bquant.gpu.structs import Divisor, Packed, TensorView
from ck_bquant.plan.launches import Buffer
from ck_bquant.plan.problem import Problem


class _Persistent(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("m_tiles", "n_tiles")),
        *((name, Divisor) for name in ("stripe_tiles", "stripe_height", "last_stripe_height")),
    )


class _Balanced(ctypes.Structure):
    _fields_ = (("m_tiles", Divisor), ("parts", Divisor))


class _Grouped(ctypes.Structure):
    _fields_ = (("offsets", TensorView), ("groups", ctypes.c_int32), ("zeros_end", ctypes.c_int32))


class _Stream(ctypes.Structure):
    _fields_ = (
        ("parts", ctypes.c_void_p),
        ("order", _Persistent),
        *((name, ctypes.c_uint32) for name in ("whole_tiles", "shared_depth")),
        *((name, Divisor) for name in ("tile_depth", "share_depth")),
    )


@dataclass(frozen=True)
class Stream:
    """See include/ck_bquant/gemm/multistage/stream_scheduler.hpp. Depths count tiles of K."""

    m_tiles: int
    n_tiles: int
    shared_tiles: int
    tile_depth: int
    share_depth: int

    @classmethod
    def of(cls, m_tiles: int, n_tiles: int, tile_depth: int, split: int, blocks: int) -> Self:
        """`blocks` run at once. Each tile of the last round gets `split` of them, or as many as there are."""
        rest = m_tiles * n_tiles % blocks
        share_depth = ceil_div(rest * tile_depth, min(rest * split, blocks)) if rest else tile_depth
        return cls(m_tiles, n_tiles, rest * (share_depth < tile_depth), tile_depth, share_depth)

    @property
    def whole_tiles(self) -> int:
        return self.m_tiles * self.n_tiles - self.shared_tiles

    @property
    def shares(self) -> int:
        return ceil_div(self.shared_tiles * self.tile_depth, self.share_depth)

    @property
    def parts(self) -> int:
        """At most."""
        return self.shares + self.shared_tiles - 1

    def packed(self, raster: int, parts: Buffer[Array] | None) -> Packed:
        order, depths = _order(self.m_tiles, self.n_tiles, raster), map(Divisor.of, (self.tile_depth, self.share_depth))
        struct = _Stream(None, order, self.whole_tiles, self.shared_tiles * self.tile_depth, *depths)
        return Packed.of(struct, parts=parts.address() if parts else None)


def persistent(m_tiles: int, n_tiles: int, raster: int) -> Packed:
    return Packed.of(_order(m_tiles, n_tiles, raster))


def _order(m_tiles: int, n_tiles: int, raster: int) -> _Persistent:
    height = min(raster, m_tiles)
    return _Persistent(m_tiles, n_tiles, *map(Divisor.of, (height * n_tiles, height, m_tiles % height or height)))


def balanced(m_tiles: int, parts: int) -> Packed:
    return Packed.of(_Balanced(Divisor.of(m_tiles), Divisor.of(parts)))


def grouped(offsets: Buffer[Array], problem: Problem) -> Packed:
    zeros_end = problem.m if problem.zeroes_other_rows else 0
    return Packed.of(
        _Grouped(TensorView.of_row(offsets.holds.layout), *offsets.holds.shape, zeros_end), offsets=offsets.address()
    )
