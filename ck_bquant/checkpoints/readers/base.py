"""What every format's reader has, and the steps that several share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.formats import ELEMENTS
from ck_bquant.packing import grid_shape, pack_codes, packed_shape
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

Config = Mapping[str, Any]
Shape = tuple[int, ...]
Block = tuple[int, int]


class Weight(NamedTuple):
    qweight: QuantTensor
    input_order: torch.Tensor | None = None


class Activations(NamedTuple):
    a_quant: Scheme | None = None
    input_scale: torch.Tensor | None = None


class Reader(ABC):
    """Turns one layer's stored tensors into a QuantTensor. Its constructor refuses a config that it cannot follow."""

    parts: ClassVar[Collection[str]] = ()
    """The tensors that only a quantized layer has."""

    def reads(self, stored: Stored) -> bool:
        has_codes = "weight" in stored and not stored.header("weight").is_floating_point()
        return has_codes or any(part in stored for part in self.parts)

    def loaded_bytes(self, stored: Stored) -> int:
        return stored.nbytes

    @abstractmethod
    def weight(self, stored: Stored, shape: Shape) -> Weight:
        """The [N, K] weight, or a stack of them, in the plain layout."""

    def activations(self, stored: Stored) -> Activations:
        return Activations()


def require(what: str, value: object, allowed: Collection[object]) -> None:
    if value not in list(allowed):
        raise ValueError(f"{what} is {value!r}, which is not supported; expected {' or '.join(map(repr, allowed))}")


def refuse_options(format_name: str, config: Config, options: Collection[str]) -> None:
    for option in options:
        if config.get(option):
            raise ValueError(f"the {format_name} config has {option}, which is not supported")


def group_block(what: str, size: object) -> Block:
    if type(size) is not int or (size < 1 and size != -1):
        raise ValueError(f"{what} is {size!r}; expected a positive integer, or -1 for whole rows")
    return 1, size


def matches(pattern: str, stored: Stored) -> bool:
    try:
        return any(re.match(pattern, name) for name in stored.names)
    except re.error as error:
        raise ValueError(f"the quantization config has {pattern!r}; expected a regular expression ({error})") from error


def matrix_shape(stored: Stored, shape: Shape) -> tuple[int, int]:
    if len(shape) != 2:
        raise ValueError(f"{stored.name} is a stack of experts; expected one set of tensors for each in this format")
    return shape[0], shape[1]


def plain_weight(stored: Stored, shape: Shape, element: str, block: Block, codes: str, scales: str) -> QuantTensor:
    """A weight whose bytes are stored just as QuantTensor takes them."""
    is_swapped = stored.is_stack and stored.is_transposed
    if is_swapped:
        shape, block = swapped(shape), block[::-1]
    kind = ELEMENTS[element]
    dtypes = [dtype for dtype in (kind.dtype, torch.uint8 if kind.bits == 4 else None) if dtype]
    data = stored.take(codes, dtypes, packed_shape(shape, kind)).view(torch.uint8)
    grid = stored.scales(scales, grid_shape(shape, block))
    weight = QuantTensor(data, grid, element=element, block=block, shape=shape)
    return weight.mT.plain() if is_swapped else weight


def swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def int4_weight(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, block: Block) -> QuantTensor:
    """From [N, K] codes, one to a byte. Zeros that are all 8 are dropped, as kernels run faster without."""
    kind = ELEMENTS["int4"]
    if zeros is not None and bool((zeros == 8).all()):
        zeros = None
    return QuantTensor(pack_codes(codes, kind), scales, element="int4", block=block, shape=codes.shape, zeros=zeros)


def sorted_by_group(
    stored: Stored, part: str, codes: torch.Tensor, block: Block
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Act-order: the [N, K] codes with each group's columns together, and the order if that moved any."""
    k = codes.shape[1]
    groups = stored.take(part, (torch.int32, torch.int64), (k,)).long()
    natural = torch.arange(k, device=groups.device) // (k if block[1] == -1 else block[1])
    if torch.equal(groups, natural):
        return codes, None
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], natural):
        raise ValueError(f"{stored.key(part)} does not put the {k} inputs in groups of {block[1]}")
    return codes[:, order], order
