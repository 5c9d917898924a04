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
    stages: float
    stages_in_flight: float
    tile_bytes: float
    staged_outputs: float
    direct_outputs: float
    split_outputs: float
    cluster: float
    overlaps_launch: float
    """1 if the next kernel's block fits beside this one's."""
    memory_bytes: float


@dataclass(frozen=True)
class HopperRates:
    launch: float = 2.5
    overlap_gain: float = 0.3
    cluster: float = 0.15
    memory: float = 3.4e-7
    tensor: float = 6e-4
    decode_issue: float = 8e-4
    scale_issue: float = 8e-4
    stage_issue: float = 0.02
    l2: float = 1.3e-5
    chain_tensor: float = 5e-4
    chain_decode: float = 5e-4
    chain_scale: float = 5e-4
    chain_wait: float = 0.05
    chain_stage: float = 0.03
    load_latency: float = 0.8
    power_tensor: float = 6e-4
    power_instruction: float = 1e-4
    power_byte: float = 1e-6
    tile: float = 0.3
    staged_output: float = 2e-5
    direct_output: float = 6e-5
    split_output: float = 8e-5
    sharpness: float = 5.0

    def estimate(self, w: HopperWork) -> float:
        issue = w.decode_instructions * self.decode_issue + w.scale_instructions * self.scale_issue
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
            w.mean_tiles_per_sm * (w.groups * power + w.tile_bytes * self.power_byte),
        )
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
    """For one turn, like the next three."""
    token_instructions: float
    weight_bytes: float
    token_bytes: float
    quantizes: float
    """1 under `a_quant`."""
    k_tiles: float
    overlaps_launch: float
    """The share of the next kernel's blocks that fit beside this one's."""
    memory_bytes: float


@dataclass(frozen=True)
class DecodeRates:
    launch: float = 1.5
    overlap_gain: float = 0.5
    memory: float = 3.2e-7
    weight_issue: float = 2e-4
    token_issue: float = 2e-4
    turn_issue: float = 0.012
    wave_issue: float = 0.03
    l2_weight: float = 1.3e-5
    l2_token: float = 1.3e-5
    chain_instruction: float = 1e-3
    chain_quantize: float = 0.2
    load_latency: float = 0.6
    round: float = 0.5
    sharpness: float = 4.0

    def estimate(self, w: DecodeWork) -> float:
        issue = w.weight_instructions * self.weight_issue + w.token_instructions * self.token_issue + self.turn_issue
        chain = (
            w.weight_instructions + w.token_instructions
        ) * self.chain_instruction + w.quantizes * self.chain_quantize
        return (
            self.launch
            - w.overlaps_launch * self.overlap_gain
            + _soft_max(
                self.sharpness,
                w.memory_bytes * self.memory,
                w.blocks_per_sm * (w.k_tiles * issue + w.waves * self.wave_issue),
                w.blocks_per_sm * w.k_tiles * (w.weight_bytes * self.l2_weight + w.token_bytes * self.l2_token),
                w.rounds * (self.round + w.turns * (chain + self.load_latency / w.stages)),
            )
        )


def _soft_max(sharpness: float, *times: float) -> float:
    return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]


HOPPER_RATES = HopperRates()
DECODE_RATES = DecodeRates()
