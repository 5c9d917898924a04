"""The formats of codes. Each owns its packing, decoding and rounding; include/ck_bquant/numeric has the same in C++."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from ck_bquant.base.arithmetic import ceil_div


@dataclass(frozen=True)
class Element(ABC):
    """Its name is also the name of its C++ type. Codes that are not packed are uint8, one to a byte."""

    name: str
    bits: int
    largest: float
    dtype: torch.dtype | None = None
    """The torch dtype that may hold the packed codes, besides uint8."""
    default_zero: int | None = None
    """The code that stands for 0 without `zeros`; None for a format that takes no zeros."""
    mantissa_bits: int | None = None
    """None for integers."""
    high_nibble_first: bool = False
    as_fp8: str | None = None
    """The FP8 element as which a matrix instruction can read its values with no change."""
    has_quantize_kernels: ClassVar[bool] = False
    """Whether include/ck_bquant/numeric/words.hpp converts it. Otherwise torch ops quantize and dequantize it."""

    @abstractmethod
    def decode(self, codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The unscaled values."""

    @abstractmethod
    def encode(self, scaled: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
        """The nearest codes, ties to even. It may overwrite `scaled`."""

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    @property
    def has_nan(self) -> bool:
        return False

    @property
    def takes_zeros(self) -> bool:
        return self.default_zero is not None

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def shares_bytes(self) -> bool:
        """Then a matrix has one axis along which it is packed, which its strides do not show."""
        return self.bits < 8

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """That may hold the packed codes."""
        return (torch.uint8, self.dtype) if self.dtype else (torch.uint8,)

    @property
    def stored_dtype(self) -> torch.dtype:
        """Of the codes that `quantize` returns."""
        return torch.uint8 if self.shares_bytes else self.dtypes[-1]

    def scales_exactly(self, scale_dtype: torch.dtype) -> bool:
        """Whether bf16 and fp16 both hold any code's value times any such scale."""
        return False

    def bytes_for(self, count: int) -> int:
        return ceil_div(count * self.bits, 8)

    def fills(self, count: int, chunk_bytes: int) -> bool:
        """Whether that many codes end exactly where a chunk does."""
        return count * self.bits % (8 * chunk_bytes) == 0

    def packed_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the result of `pack`."""
        return (*shape[:-1], self.bytes_for(shape[-1]))

    def pack(self, codes: torch.Tensor) -> torch.Tensor:
        """Row-major bytes. Codes that share bytes do so along the last axis."""
        if not self.shares_bytes:
            return codes.contiguous()
        if codes.shape[-1] % 2:
            codes = torch.nn.functional.pad(codes, (0, 1))
        even, odd = codes[..., 0::2], codes[..., 1::2]
        low, high = (odd, even) if self.high_nibble_first else (even, odd)
        return torch.add(low, high, alpha=16).contiguous()

    def unpack(self, data: torch.Tensor, length: int) -> torch.Tensor:
        """The inverse of `pack`, for a last axis of `length` codes."""
        if not self.shares_bytes:
            return data
        low, high = data & 15, data >> 4
        return torch.stack((high, low) if self.high_nibble_first else (low, high), -1).flatten(-2)[..., :length]


class OffsetInteger(Element):
    """A code stands for itself less a zero."""

    has_quantize_kernels = True

    def decode(self, codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        assert self.default_zero is not None
        return codes.to(dtype) - self.default_zero

    def encode(self, scaled: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
        offset = self.default_zero if zero is None else zero
        assert offset is not None
        return scaled.round_().add_(offset).clamp_(0, self.top_code).to(torch.uint8)


class SignedByte(Element):
    has_quantize_kernels = True

    def decode(self, codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return codes.view(torch.int8).to(dtype)

    def encode(self, scaled: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
        return scaled.round_().clamp_(-128, 127).to(torch.int8).view(torch.uint8)


class Fp8(Element):
    """torch converts these."""

    has_quantize_kernels = True

    @property
    def has_nan(self) -> bool:
        return True

    def decode(self, codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return codes.view(self.stored_dtype).to(dtype)

    def encode(self, scaled: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
        return scaled.clamp_(-self.largest, self.largest).to(self.dtype).view(torch.uint8)


class E2M1(Element):
    has_quantize_kernels = True

    def scales_exactly(self, scale_dtype: torch.dtype) -> bool:
        return scale_dtype == torch.float8_e4m3fn

    def decode(self, codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        # The inverse of the curve below. A table would be a copy from the host, which a graph cannot capture.
        steps = (codes & 7).to(dtype)
        size = torch.maximum(torch.maximum(steps / 2, steps - 2), steps * 2 - 8)
        return torch.where(codes > 7, -size, size)

    def encode(self, scaled: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
        # Codes step by 0.5 up to 2, by 1 up to 4 and then by 2. That curve is concave: the least of three lines.
        size = scaled.abs().clamp_(max=self.largest)
        code = torch.minimum((size * 2).round_(), size.round().add_(2))
        code = torch.minimum(code, size.mul_(0.5).round_().add_(4))
        return code.to(torch.uint8).add_(scaled.signbit(), alpha=8)


ELEMENTS = {
    element.name: element
    for element in (
        OffsetInteger("int4", 4, 7, default_zero=8, as_fp8="e4m3"),
        OffsetInteger("pk_int4", 4, 7, default_zero=8, high_nibble_first=True, as_fp8="e4m3"),
        SignedByte("int8", 8, 127, torch.int8),
        E2M1("e2m1", 4, 6, torch.float4_e2m1fn_x2, mantissa_bits=1, as_fp8="e4m3"),
        Fp8("e4m3", 8, 448, torch.float8_e4m3fn, mantissa_bits=3, as_fp8="e4m3"),
        Fp8("e5m2", 8, 57344, torch.float8_e5m2, mantissa_bits=2, as_fp8="e5m2"),
        Fp8("e4m3fnuz", 8, 240, torch.float8_e4m3fnuz, mantissa_bits=3, as_fp8="e4m3fnuz"),
        Fp8("e5m2fnuz", 8, 57344, torch.float8_e5m2fnuz, mantissa_bits=2, as_fp8="e5m2fnuz"),
    )
}


def element_named(name: str) -> Element:
    if not isinstance(name, str) or name not in ELEMENTS:
        raise ValueError(f"element is {name!r}; expected one of {', '.join(ELEMENTS)}")
    return ELEMENTS[name]
