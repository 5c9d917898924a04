"""The cost model of the multistage pipeline."""

from dataclasses import dataclass

from ck_bquant.gpu.gemm.rates import Cycles, MemoryTime, soft_max

_UNHIDDEN_SHARE = 0.5
"""Of the other instructions, where slow tensor cores are the limit. It is assumed, as an H100's never are."""


@dataclass(frozen=True)
class MultistageWork:
    depth: float
    """The stages that the busiest multiprocessor multiplies, in all its blocks."""
    pieces: float
    """The tiles and parts of tiles that those belong to."""
    blocks: float
    """That it holds at once."""
    waves: float
    """Of a block."""
    stages: float
    products: float
    """Of 16 x 8 x 16, in one stage of a block, like the next five."""
    decode_instructions: float
    scale_instructions: float
    stage_bytes: float
    short_row_bytes: float
    """Those of plain rows, where a wave reads less of each than the banks are wide."""
    outputs: float
    """Of a tile."""
    rank_sums: float
    """That its waves add up through shared memory."""
    is_split: float
    part_bytes: float
    memory_bytes: float
    tensor_us: float
    """Of the busiest multiprocessor, at the card's peak rate."""


@dataclass(frozen=True)
class MultistageRates:
    launch: float
    memory: MemoryTime
    tensor: float
    product_issue: Cycles
    decode_issue: Cycles
    scale_issue: Cycles
    copy_issue: Cycles
    short_row_issue: Cycles
    wave_issue: Cycles
    few_waves: float
    barrier: Cycles
    shallow_ring: float
    l2: Cycles
    short_row_l2: Cycles
    load_latency: float
    piece: float
    output: Cycles
    rank_sum: Cycles
    split: float
    part: Cycles
    sharpness: float

    def estimate(self, w: MultistageWork) -> float:
        others = (
            w.decode_instructions * self.decode_issue
            + w.scale_instructions * self.scale_issue
            + w.stage_bytes * self.copy_issue
            + w.short_row_bytes * self.short_row_issue
            + w.waves * self.wave_issue
        )
        issue = w.products * self.product_issue + others
        # Other blocks fill the gaps that one leaves at its barriers and between its tiles.
        stage = issue * (1 + self.few_waves / (w.blocks * w.waves) ** 2) + self.barrier / w.blocks
        piece = (self.piece + w.outputs * self.output + w.rank_sums * self.rank_sum) / w.blocks
        # With two stages, nothing is on its way from memory for a part of each.
        idle_bus = w.depth * stage * self.shallow_ring / (w.blocks * (w.stages - 1) ** 2)
        busy = soft_max(
            self.sharpness,
            w.memory_bytes * self.memory + idle_bus,
            w.tensor_us * self.tensor + w.depth * others * _UNHIDDEN_SHARE,
            w.depth * stage,
            w.depth * (w.stage_bytes * self.l2 + w.short_row_bytes * self.short_row_l2),
            w.depth / w.blocks * self.load_latency / (w.stages - 1),
        )
        return self.launch + busy + w.pieces * piece + w.is_split * self.split + w.part_bytes * self.part
