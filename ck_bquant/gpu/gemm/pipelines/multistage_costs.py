"""The cost model of the multistage pipeline."""

from dataclasses import dataclass

from ck_bquant.gpu.gemm.rates import Cycles, MemoryTime, soft_max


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
    """Of 16 x 8 x 16, in one stage of a block, like the next four."""
    decode_instructions: float
    scale_instructions: float
    shared_bytes: float
    """Read from shared memory."""
    stage_bytes: float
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
    read_issue: Cycles
    copy_issue: Cycles
    wave_issue: Cycles
    few_waves: float
    barrier: Cycles
    l2: Cycles
    load_latency: float
    piece: float
    output: Cycles
    rank_sum: Cycles
    split: float
    part: Cycles
    sharpness: float

    def estimate(self, w: MultistageWork) -> float:
        issue = (
            w.products * self.product_issue
            + w.decode_instructions * self.decode_issue
            + w.scale_instructions * self.scale_issue
            + w.shared_bytes * self.read_issue
            + w.stage_bytes * self.copy_issue
            + w.waves * self.wave_issue
        )
        # Other blocks fill the gaps that one leaves at its barriers and between its tiles.
        stage = issue * (1 + self.few_waves / (w.blocks * w.waves) ** 2) + self.barrier / w.blocks
        piece = (self.piece + w.outputs * self.output + w.rank_sums * self.rank_sum) / w.blocks
        busy = soft_max(
            self.sharpness,
            w.memory_bytes * self.memory,
            w.tensor_us * self.tensor,
            w.depth * stage,
            w.depth * w.stage_bytes * self.l2,
            w.depth / w.blocks * self.load_latency / (w.stages - 1),
        )
        return self.launch + busy + w.pieces * piece + w.is_split * self.split + w.part_bytes * self.part
