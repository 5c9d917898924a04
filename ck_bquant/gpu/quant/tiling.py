"""Chooses how many values a block of threads takes. Nothing depends on the number of rows, so no M compiles anew."""

from dataclasses import dataclass, replace

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.plan.quantize_config import QuantizeConfig

PIECE = 8
"""The neighbouring values that a lane moves at a time."""
BLOCK_SIDES = (8, 16, 32, 64, 128)
"""What a few lanes of a wave, or the layers of a band, can cover exactly."""
SCRATCH_BYTES = 192
"""Of Scratch in include/ck_bquant/quant/row_tile.hpp."""

_MAX_THREADS = 512
_REGISTERS_PER_SM = 65536
_MAX_HELD_BYTES = 256  # of a lane's inputs; more would spill
_ROW_THREADS, _ROW_PIECES = 256, 2
_BAND_THREADS, _BAND_PIECES = 128, 8


@dataclass(frozen=True)
class Policy:
    """The tiling in include/ck_bquant/quant/piece.hpp."""

    threads: int
    lanes: int
    pieces: int
    blocks_per_sm: int = 1

    def __str__(self) -> str:
        return f"t{self.threads}_l{self.lanes}_p{self.pieces}"

    def within(self, registers: int) -> "Policy":
        """Left alone, the compiler takes so many that too few loads are in flight."""
        return replace(self, blocks_per_sm=max(_REGISTERS_PER_SM // (registers * self.threads), 1))


def transposing_policy(block_columns: int, bytes_per_value: int) -> Policy:
    """For TransposedRows. A tile takes two sectors from each column, if it can do so in 32 KB."""
    lanes = max(block_columns // PIECE, 4)
    policy = Policy(min(32 * lanes, 512 // bytes_per_value), lanes, PIECE)
    return policy.within(40 * bytes_per_value)


def span_policy(columns: int, block_columns: int, config: QuantizeConfig) -> Policy:
    """For tiles that may split a row between blocks of scales. Narrow rows share a tile."""
    threads, pieces = config.threads or _ROW_THREADS, config.pieces or _ROW_PIECES
    return Policy(threads, min(max(_lanes_to_cover(columns, pieces), block_columns // PIECE), threads), pieces)


def whole_row_policy(columns: int, block_columns: int, bytes_per_value: int, config: QuantizeConfig) -> Policy | None:
    """For tiles that hold whole rows in registers; None for rows too wide for that."""
    lanes = min(max(_lanes_to_cover(columns, config.pieces or _ROW_PIECES), block_columns // PIECE), _MAX_THREADS)
    pieces = ceil_div(columns, lanes * PIECE)
    if pieces > PIECE or pieces * PIECE * bytes_per_value > _MAX_HELD_BYTES:
        return None
    return Policy(max(config.threads or _ROW_THREADS, lanes), lanes, pieces)


def band_policy(band_rows: int, block_columns: int, config: QuantizeConfig) -> Policy:
    """For tiles that are a band tall. They are at least a line of codes wide."""
    fewest_lanes = max(block_columns, 128) // PIECE
    pieces = max(config.pieces or _BAND_PIECES, band_rows * fewest_lanes // _MAX_THREADS)
    layers = band_rows // pieces
    lanes = max((config.threads or _BAND_THREADS) // layers, fewest_lanes)
    return Policy(lanes * layers, lanes, pieces)


def _lanes_to_cover(columns: int, pieces: int) -> int:
    return 1 << (ceil_div(columns, pieces * PIECE) - 1).bit_length()
