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
    gathered_scales: float
    """The work of a thread that loads scales."""
    token_scales: float
    """That a lane loads from shared memory."""
    stages: float
    stages_in_flight: float
    tile_bytes: float
    """Read from L2."""
    received_bytes: float
    """Those, and what a peer multicasts."""
    staged_outputs: float
    direct_outputs: float
    split_outputs: float
    cluster: float
    uneven_cluster: float
    """1 for clusters that do not tile the chip."""
    memory_bytes: float


@dataclass(frozen=True)
class HopperRates:
    launch: float = 1.31
    cluster: float = 0.0436
    memory: float = 3.38e-07
    uneven_cluster: float = 0.0369
    token_scale: float = 0.0016
    tensor: float = 0.000498
    decode_issue: float = 0.000376
    scale_issue: float = 0.000744
    stage_issue: float = 0.0255
    tensor_issue: float = 0.000312
    gather_issue: float = 0.00592
    run_issue: float = 0.015
    gather: float = 0.0146
    l2: float = 7.5e-06
    receive: float = 5.89e-06
    chain_tensor: float = 0.000246
    chain_decode: float = 0.000826
    chain_scale: float = 0.00168
    chain_wait: float = 0.0391
    load_latency: float = 0.551
    power_instruction: float = 0.00125
    tile: float = 0.81
    staged_output: float = 2.2e-05
    direct_output: float = 8.81e-05
    split_output: float = 0.000118
    sharpness: float = 3.4

    def estimate(self, w: HopperWork) -> float:
        issue = w.decode_instructions * self.decode_issue + w.scale_instructions * self.scale_issue
        issue = issue + w.token_scales * self.token_scale + w.mma_cycles * self.tensor_issue
        chain = w.mma_cycles * self.chain_tensor + w.waits * self.chain_wait
        chain = chain + w.decode_instructions * self.chain_decode + w.scale_instructions * self.chain_scale
        power = (w.decode_instructions + w.scale_instructions) * self.power_instruction
        loop = w.depth * _soft_max(
            self.sharpness,
            w.tiles_per_sm * w.groups * w.mma_cycles * self.tensor,
            w.tiles_per_sm
            * (
                w.groups * (issue + w.stages * self.stage_issue + self.run_issue)
                + w.gathered_scales * self.gather_issue
            ),
            w.rounds * w.gathered_scales * self.gather,
            w.mean_tiles_per_sm * w.tile_bytes * self.l2,
            w.tiles_per_sm * w.received_bytes * self.receive,
            w.rounds * chain,
            w.rounds * w.stages / w.stages_in_flight * self.load_latency,
            w.mean_tiles_per_sm * w.groups * power,
        )
        loop = loop * (1 + w.uneven_cluster * self.uneven_cluster)
        outputs = w.staged_outputs * self.staged_output + w.direct_outputs * self.direct_output
        epilogue = self.tile + outputs + w.split_outputs * self.split_output
        fixed = self.launch + (w.cluster - 1) * self.cluster + epilogue
        return fixed + _soft_max(self.sharpness, loop + (w.rounds - 1) * epilogue, w.memory_bytes * self.memory)


@dataclass(frozen=True)
class DecodeWork:
    blocks_per_sm: float
    rounds: float
    last_round_gap: float
    """What a last round lacks of being full, over all rounds; 0 if there is only one."""
    unused_slabs: float
    """The share of the blocks' slabs that lie past their part of N."""
    waves: float
    turns: float
    """The tiles of K that each wave multiplies."""
    stages: float
    weight_instructions: float
    """For one turn, like the next."""
    token_instructions: float
    bytes_in_flight: float
    """Of weights, on a multiprocessor."""
    k_tiles: float
    memory_bytes: float


@dataclass(frozen=True)
class DecodeRates:
    memory: float = 3.28e-07
    weight_issue: float = 0.000146
    token_issue: float = 0.000506
    wave_issue: float = 0.0195
    chain_instruction: float = 0.000774
    shallow_ring: float = 58.1
    last_round: float = 0.195
    unused_slab: float = 0.0718
    wave: float = 0.0181
    stage: float = 0.192
    drain: float = 1.03
    load_latency: float = 0.442
    round: float = 1.21
    sharpness: float = 1.78

    def estimate(self, w: DecodeWork) -> float:
        issue = w.weight_instructions * self.weight_issue + w.token_instructions * self.token_issue
        chain = (w.weight_instructions + w.token_instructions) * self.chain_instruction
        memory = w.memory_bytes * self.memory * (1 + self.shallow_ring / w.bytes_in_flight)
        memory = memory * (1 + w.last_round_gap * self.last_round + w.unused_slabs * self.unused_slab)
        busy = _soft_max(
            self.sharpness,
            memory,
            w.blocks_per_sm * (w.k_tiles * issue + w.waves * self.wave_issue),
            w.rounds * (self.round + w.turns * (chain + self.load_latency / w.stages)),
        )
        # The last turn's arithmetic overlaps no load.
        start = w.stages * self.stage + w.waves * self.wave
        return start + busy + chain * self.drain


def _soft_max(sharpness: float, *times: float) -> float:
    return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]


HOPPER_RATES = HopperRates()
DECODE_RATES = DecodeRates()
