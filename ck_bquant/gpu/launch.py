"""One kernel launch, complete but for the addresses of its tensors."""

from dataclasses import dataclass

_SOURCE = """\
#include "ck_bquant/{folder}/{header}.hpp"

namespace ck_bquant::{folder} {{

{definitions}
using Kernel = {kernel};
static_assert(Kernel::threads == {threads} && Kernel::shared_bytes == {shared_bytes});

CK_DEFINE_KERNEL({name}, Kernel)

}}  // namespace ck_bquant::{folder}
"""


@dataclass(frozen=True)
class Instance:
    """A translation unit that defines the kernel `name`."""

    name: str
    source: str


def instance_in(
    folder: str, header: str, name: str, kernel: str, *, threads: int, shared_bytes: int, definitions: str = ""
) -> Instance:
    """For the C++ type `kernel`, which may use `definitions`. The folder of its header is also its namespace."""
    source = _SOURCE.format(
        folder=folder,
        header=header,
        name=name,
        kernel=kernel,
        threads=threads,
        shared_bytes=shared_bytes,
        definitions=definitions,
    )
    return Instance(name, source)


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
