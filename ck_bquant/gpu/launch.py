"""One kernel launch, complete but for the addresses of its tensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Instance:
    """A translation unit that defines the kernel `name`."""

    name: str
    source: str


@dataclass(frozen=True)
class TensorMap:
    """A stack of matrices for Hopper's copy engine. Sizes are (elements of a row, rows, matrices)."""

    offset: int
    """Of the encoded map in the arguments."""
    pointer: int
    """Which of the launch's pointers it describes."""
    element_bytes: int
    shape: tuple[int, int, int]
    pitches: tuple[int, int]
    """The bytes from one row to the next, and from one matrix to the next."""
    box: tuple[int, int, int]
    swizzle: int


@dataclass(frozen=True)
class Launch:
    instance: Instance
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    arguments: bytes
    pointer_offsets: tuple[int, ...]
    """Where each pointer goes in the arguments."""
    maps: tuple[TensorMap, ...] = ()
    spreads: bool = False
    """Whether no multiprocessor may hold more than its share of the blocks."""
