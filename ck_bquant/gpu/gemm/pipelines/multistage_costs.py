"""The cost model of the multistage pipeline."""

from dataclasses import dataclass

from ck_bquant.gpu.gemm.rates import soft_max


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


@dataclass(frozen=True)
class MultistageRates:
    launch: float
    memory: float
    tensor: float
    product_issue: float
    decode_issue: float
    scale_issue: float
    read_issue: float
    copy_issue: float
    wave_issue: float
    few_waves: float
    barrier: float
    l2: float
    load_latency: float
    piece: float
    output: float
    rank_sum: float
    split: float
    part: float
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
            w.depth * w.products * self.tensor,
            w.depth * stage,
            w.depth * w.stage_bytes * self.l2,
            w.depth / w.blocks * self.load_latency / (w.stages - 1),
        )
        return self.launch + busy + w.pieces * piece + w.is_split * self.split + w.part_bytes * self.part
