"""The tensors in a checkpoint's files, read one at a time."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import load_state_dict

from ck_bquant.base.checks import check_dtype
from ck_bquant.formats import E8M0, SCALE_DTYPES
from ck_bquant.scheme import Scheme


class Source(Protocol):
    @property
    def headers(self) -> Mapping[str, torch.Tensor]:
        """For each key, a tensor with the right shape that need not hold the values."""

    def read(self, key: str) -> torch.Tensor: ...


@dataclass(frozen=True)
class _InMemory:
    headers: Mapping[str, torch.Tensor]

    def read(self, key: str) -> torch.Tensor:
        return self.headers[key]


class Files:
    """`headers` has a meta tensor for each key. Nothing that `read` returns keeps a file in memory."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.headers: dict[str, torch.Tensor] = {}
        self._path_of: dict[str, str] = {}
        self._opened: dict[str, safe_open] = {}
        self._unpickled = lru_cache(maxsize=1)(load_state_dict)
        for path in paths:
            headers = self._open(path) if path.endswith(".safetensors") else load_state_dict(path, map_location="meta")
            self.headers.update(headers)
            self._path_of.update(dict.fromkeys(headers, path))

    def read(self, key: str) -> torch.Tensor:
        path = self._path_of[key]
        tensor: torch.Tensor
        if path in self._opened:
            tensor = self._opened[path].get_tensor(key)
        else:
            tensor = self._unpickled(path)[key].clone()
        return tensor

    def _open(self, path: str) -> dict[str, torch.Tensor]:
        try:
            # The pages of a mapped file would stay resident until the last layer is done.
            file = self._opened[path] = safe_open(path, framework="pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}); expected a whole safetensors file") from error
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a mapping)
        return {
            key: torch.empty(part.get_shape(), dtype=_DTYPES.get(part.get_dtype(), torch.uint8), device="meta")
            for key, part in slices.items()
        }


# A header only has to give the size, and to tell dense weights from codes. The other types count as bytes.
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}


@dataclass
class Stored:
    """One layer's tensors, by the last part of their keys. Every error names the whole key."""

    files: Source
    name: str
    """The layer's name in the checkpoint."""
    keys: Mapping[str, str]
    model_name: str = ""
    """Its name in the model, where transformers has renamed it."""
    is_stack: bool = False
    """Whether it is a 3-D parameter, whose "weight_scale" is called <name>_scale."""
    is_embedding: bool = False
    is_transposed: bool = False
    """Whether the dense weight would be stored as [K, N]."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.bfloat16
    """Where the layer will run, and in what."""
    scheme: Scheme | None = None
    """How to quantize it, if it is dense."""
    siblings: Sequence["Stored"] = field(default=(), repr=False, compare=False)
    """The layers that a runtime may join it to, if it is dense."""
    taken: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, name: str, parts: Mapping[str, torch.Tensor]) -> Self:
        """A layer whose tensors are already in memory."""
        return cls(_InMemory(parts), name, {part: part for part in parts})

    def __contains__(self, part: str) -> bool:
        return part in self.keys

    @property
    def names(self) -> tuple[str, str]:
        return self.name, self.model_name

    @property
    def nbytes(self) -> int:
        return sum(self.files.headers[key].nbytes for key in self.keys.values())

    def key(self, part: str) -> str:
        return self.name + part.removeprefix("weight") if self.is_stack else f"{self.name}.{part}"

    def header(self, part: str) -> torch.Tensor:
        if part not in self.keys:
            raise ValueError(f"the checkpoint lacks {self.key(part)}")
        return self.files.headers[self.keys[part]]

    def take(self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int]) -> torch.Tensor:
        """Reads a tensor that must have `shape`. Writers differ in axes of length 1, so those are free."""
        found = tuple(self.header(part).shape)
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"{self.key(part)} has shape {found}; expected {tuple(shape)}")
        tensor = self.files.read(self.keys[part])
        check_dtype(f"{self.key(part)}'s dtype", tensor.dtype, dtypes)
        self.taken.add(part)
        return tensor.reshape(tuple(shape)).to(self.device)

    def scales(self, part: str, shape: Sequence[int], takes_bytes: bool = False) -> torch.Tensor:
        """As `take`, in the stored dtype. Bytes are e8m0, in the formats that have such scales."""
        scales = self.take(part, (*SCALE_DTYPES, torch.uint8) if takes_bytes else SCALE_DTYPES, shape)
        return scales.view(E8M0) if scales.dtype == torch.uint8 else scales

    def words(self, part: str, rows: float, columns: float) -> torch.Tensor:
        """A matrix of int32. The last word along an axis may be partly filled."""
        return self.take(part, (torch.int32,), (math.ceil(rows), math.ceil(columns)))

    def outer_scales(self, part: str, shape: Sequence[int]) -> torch.Tensor:
        """As QuantTensor takes them for a weight of `shape`, from one value for each matrix."""
        return self.scales(part, (*shape[:-2], 1, 1)).float()

    def input_scale(self, part: str = "input_scale") -> torch.Tensor:
        return self.scales(part, (1, 1)).float()
