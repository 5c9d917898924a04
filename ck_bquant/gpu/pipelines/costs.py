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
    requested_lines: float
    received_bytes: float
    """What a peer multicasts included."""
    staged_outputs: float
    direct_outputs: float
    split_outputs: float
    multicasts: float
    """1 if a group that decodes must also tell a peer when a stage is free."""
    uneven_cluster: float
    """1 for clusters that do not tile the chip."""
    memory_bytes: float


@dataclass(frozen=True)
class HopperRates:
    launch: float = 1.13
    memory: float = 3.34e-07
    uneven_cluster: float = 0.0276
    token_scale: float = 0.0021
    tensor: float = 0.000493
    decode_issue: float = 0.000521
    scale_issue: float = 0.000809
    stage_issue: float = 0.0191
    tensor_issue: float = 0.00036
    gather_issue: float = 0.00552
    run_issue: float = 0.000581
    gather: float = 0.0195
    l2: float = 6.82e-06
    request: float = 0.000644
    receive: float = 6.72e-07
    chain_tensor: float = 0.000278
    chain_decode: float = 0.000755
    chain_scale: float = 0.00155
    chain_multicast: float = 0.0583
    chain_wait: float = 0.0285
    load_latency: float = 0.626
    power_instruction: float = 0.00132
    tile: float = 0.885
    staged_output: float = 5.72e-06
    direct_output: float = 2.76e-05
    split_output: float = 0.000136
    sharpness: float = 3.43

    def estimate(self, w: HopperWork) -> float:
        tensor, issue = w.groups * w.mma_cycles * self.tensor, self._issue(w)
        lines, received = w.requested_lines * self.request, w.received_bytes * self.receive
        power = w.groups * (w.decode_instructions + w.scale_instructions) * self.power_instruction
        latencies = self._chain(w), w.gathered_scales * self.gather, w.stages / w.stages_in_flight * self.load_latency
        limits = (
            *(w.tiles_per_sm * each for each in (tensor, issue, lines, received)),
            *(w.mean_tiles_per_sm * each for each in (w.tile_bytes * self.l2, power)),
            *(w.rounds * each for each in latencies),
        )
        loop = w.depth * _soft_max(self.sharpness, *limits) * (1 + w.uneven_cluster * self.uneven_cluster)
        outputs = w.staged_outputs * self.staged_output + w.direct_outputs * self.direct_output
        epilogue = self.tile + outputs + w.split_outputs * self.split_output
        busy = _soft_max(self.sharpness, loop + (w.rounds - 1) * epilogue, w.memory_bytes * self.memory)
        return self.launch + busy + epilogue

    def _issue(self, w: HopperWork) -> float:
        """wgmma takes issue slots too, so its time adds to that of the other instructions."""
        math = w.mma_cycles * self.tensor_issue + w.decode_instructions * self.decode_issue
        scaling = w.scale_instructions * self.scale_issue + w.token_scales * self.token_scale
        upkeep = w.stages * self.stage_issue + self.run_issue
        return w.groups * (math + scaling + upkeep) + w.gathered_scales * self.gather_issue

    def _chain(self, w: HopperWork) -> float:
        """What one group does in a row, however idle the rest of the multiprocessor is."""
        instructions = w.decode_instructions * self.chain_decode + w.scale_instructions * self.chain_scale
        waits = w.waits * self.chain_wait + w.multicasts * self.chain_multicast
        return w.mma_cycles * self.chain_tensor + instructions + waits


@dataclass(frozen=True)
class DecodeWork:
    blocks_per_sm: float
    rounds: float
    last_round_gap: float
    """What a last round lacks of being full, over all rounds; 0 if there is only one."""
    more_m_tiles: float
    """Past the first, as a power of two."""
    unused_slabs: float
    """The share of the blocks' slabs that lie past their part of N."""
    waves: float
    turns: float
    """The tiles of K that each wave multiplies."""
    stages: float
    weight_instructions: float
    """For one turn, like the next two."""
    token_instructions: float
    turn_bytes: float
    bytes_in_flight: float
    """Of weights, on a multiprocessor."""
    k_tiles: float
    memory_bytes: float


@dataclass(frozen=True)
class DecodeRates:
    memory: float = 3.12e-07
    weight_issue: float = 0.000159
    token_issue: float = 0.000243
    wave_issue: float = 0.0206
    l2: float = 5.59e-06
    chain_instruction: float = 0.000913
    shallow_ring: float = 4.76
    last_round: float = 0.241
    m_tile: float = 0.417
    unused_slab: float = 0.049
    wave: float = 0.0286
    stage: float = 0.143
    drain: float = 1.17
    load_latency: float = 0.138
    round: float = 1.42
    sharpness: float = 1.9

    def estimate(self, w: DecodeWork) -> float:
        issue = w.weight_instructions * self.weight_issue + w.token_instructions * self.token_issue
        chain = (w.weight_instructions + w.token_instructions) * self.chain_instruction
        memory = w.memory_bytes * self.memory * (1 + self.shallow_ring / w.bytes_in_flight)
        memory = memory * (1 + w.last_round_gap * self.last_round + w.unused_slabs * self.unused_slab)
        busy = _soft_max(
            self.sharpness,
            memory,
            w.blocks_per_sm * (w.k_tiles * issue + w.waves * self.wave_issue),
            w.blocks_per_sm * w.k_tiles * w.turn_bytes * self.l2,
            w.rounds * (self.round + w.turns * (chain + self.load_latency / w.stages)),
        )
        start = w.more_m_tiles * self.m_tile + w.stages * self.stage + w.waves * self.wave
        # The last turn's arithmetic overlaps no load.
        return start + busy + chain * self.drain


def _soft_max(sharpness: float, *times: float) -> float:
    return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]


HOPPER_RATES = HopperRates()
DECODE_RATES = DecodeRates()
