"""What the planner and the compiler need to know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass

WAVE_SIZE = 32
_RESERVED_SHARED_BYTES = 1024
"""What the driver keeps of a multiprocessor's shared memory for each block."""


@dataclass(frozen=True)
class Target:
    arch: str
    """As the compiler names it, such as "sm_90a"."""
    multiprocessors: int
    shared_bytes: int
    """Of one multiprocessor."""

    @staticmethod
    def named(arch: str) -> Target:
        """A typical GPU of an architecture, to plan and compile for without having one."""
        if arch not in _TYPICAL:
            raise ValueError(f"arch is {arch!r}; expected one of {', '.join(_TYPICAL)}")
        return Target(arch, *_TYPICAL[arch])

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_dependent_launch(self) -> bool:
        return int(self.arch.removeprefix("sm_").removesuffix("a")) >= 90

    def shared_bytes_per_block(self, blocks_per_sm: int) -> int:
        return self.shared_bytes // blocks_per_sm - _RESERVED_SHARED_BYTES


_TYPICAL = {
    "sm_80": (108, 164 * 1024),
    "sm_86": (84, 100 * 1024),
    "sm_89": (128, 100 * 1024),
    "sm_90a": (132, 228 * 1024),
    "sm_100": (148, 228 * 1024),
    "sm_120": (170, 100 * 1024),
}
