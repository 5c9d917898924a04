"""Estimates of a kernel's time in microseconds, from counts of its work.

Each limit (tensor cores, instruction issue, L2, memory, latency) gives a time, and the longest wins, softly.
The rates were fitted to timings on an H100 by tuning/fit_costs.py, which passes arrays for the counts.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class HopperWork:
    """Counts for one tile are per 128 of K."""

    depth: float
    """How many times 128 of K a block sums for each tile."""
    tiles_per_sm: float
    mean_tiles_per_sm: float
    rounds: float
    """Tiles that one block, or one place for a block, does in turn."""
    groups: float
    """Of four waves."""
    mma_cycles: float
    """For one group, like the next three."""
    decode_instructions: float
    scale_instructions: float
    waits: float
    """For all of the group's wgmmas to finish."""
    token_scales: float
    """That a lane loads from shared memory."""
    stages: float
    stages_in_flight: float
    tile_bytes: float
    staged_outputs: float
    direct_outputs: float
    split_outputs: float
    cluster: float
    uneven_cluster: float
    """1 for clusters that do not tile the chip."""
    overlaps_launch: float
    """1 if the next kernel's block fits beside this one's."""
    memory_bytes: float


@dataclass(frozen=True)
class HopperRates:
    launch: float = 1.47
    overlap_gain: float = 0.552
    cluster: float = 0.152
    memory: float = 3.31e-07
    uneven_cluster: float = 0.0438
    token_scale: float = 0.00338
    tensor: float = 0.000481
    decode_issue: float = 0.000901
    scale_issue: float = 0.000239
    stage_issue: float = 0.0436
    l2: float = 5.27e-06
    chain_tensor: float = 0.00024
    chain_decode: float = 0.000776
    chain_scale: float = 0.000542
    chain_wait: float = 0.0527
    chain_stage: float = 0.0478
    load_latency: float = 0.578
    power_tensor: float = 0.000152
    power_instruction: float = 0.000759
    tile: float = 0.648
    staged_output: float = 5.14e-05
    direct_output: float = 0.000178
    split_output: float = 0.00012
    sharpness: float = 2.54

    def estimate(self, w: HopperWork) -> float:
        issue = w.decode_instructions * self.decode_issue + w.scale_instructions * self.scale_issue
        issue = issue + w.token_scales * self.token_scale
        chain = w.mma_cycles * self.chain_tensor + w.waits * self.chain_wait + w.stages * self.chain_stage
        chain = chain + w.decode_instructions * self.chain_decode + w.scale_instructions * self.chain_scale
        power = (
            w.mma_cycles * self.power_tensor + (w.decode_instructions + w.scale_instructions) * self.power_instruction
        )
        loop = w.depth * _soft_max(
            self.sharpness,
            w.tiles_per_sm * w.groups * w.mma_cycles * self.tensor,
            w.tiles_per_sm * w.groups * (issue + w.stages * self.stage_issue),
            w.tiles_per_sm * w.tile_bytes * self.l2,
            w.rounds * chain,
            w.rounds * w.stages / w.stages_in_flight * self.load_latency,
            w.mean_tiles_per_sm * w.groups * power,
        )
        loop = loop * (1 + w.uneven_cluster * self.uneven_cluster)
        outputs = w.staged_outputs * self.staged_output + w.direct_outputs * self.direct_output
        epilogue = self.tile + outputs + w.split_outputs * self.split_output
        fixed = self.launch - w.overlaps_launch * self.overlap_gain + (w.cluster - 1) * self.cluster + epilogue
        return fixed + _soft_max(self.sharpness, loop + (w.rounds - 1) * epilogue, w.memory_bytes * self.memory)


@dataclass(frozen=True)
class DecodeWork:
    blocks_per_sm: float
    rounds: float
    waves: float
    turns: float
    """The tiles of K that each wave multiplies."""
    stages: float
    weight_instructions: float
    """For one turn, like the next two."""
    token_instructions: float
    token_bytes: float
    bytes_in_flight: float
    """Of weights, on a multiprocessor."""
    k_tiles: float
    overlaps_launch: float
    """1 if a block of the next kernel can start before the multiprocessor is empty."""
    memory_bytes: float


@dataclass(frozen=True)
class DecodeRates:
    launch: float = 0.922
    overlap_gain: float = 0.14
    memory: float = 3.34e-07
    weight_issue: float = 0.000181
    token_issue: float = 0.000422
    wave_issue: float = 0.0258
    l2: float = 4.3e-06
    chain_instruction: float = 0.000987
    shallow_ring: float = 635.0
    drain: float = 0.066
    load_latency: float = 0.27
    round: float = 1.41
    sharpness: float = 2.03

    def estimate(self, w: DecodeWork) -> float:
        issue = w.weight_instructions * self.weight_issue + w.token_instructions * self.token_issue
        chain = (w.weight_instructions + w.token_instructions) * self.chain_instruction
        memory = w.memory_bytes * self.memory * (1 + self.shallow_ring / w.bytes_in_flight)
        busy = _soft_max(
            self.sharpness,
            memory,
            w.blocks_per_sm * (w.k_tiles * issue + w.waves * self.wave_issue),
            w.blocks_per_sm * w.k_tiles * w.token_bytes * self.l2,
            w.rounds * (self.round + w.turns * (chain + self.load_latency / w.stages)),
        )
        # The last turn's arithmetic overlaps no load.
        return self.launch - w.overlaps_launch * self.overlap_gain + busy + chain * self.drain


def _soft_max(sharpness: float, *times: float) -> float:
    return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]


HOPPER_RATES = HopperRates()
DECODE_RATES = DecodeRates()
