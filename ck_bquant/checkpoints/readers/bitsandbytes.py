"""bitsandbytes' NF4. Codes and blocks run through the flattened matrix, and the scales may be quantized in turn."""

import json
import math
from typing import Literal

import torch
from pydantic import FiniteFloat, PositiveInt, StrictInt

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.checkpoints.errors import UnsupportedError
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Reader, Shape, Weight
from ck_bquant.checkpoints.readers.sections import Config, Flag, Names, Off, Root, Section
from ck_bquant.formats import ELEMENTS
from ck_bquant.scheme import SCHEMES, Scheme
from ck_bquant.tensor import QuantTensor

_STATE = "weight.quant_state.bitsandbytes__nf4"
_NF4, _HIGH_NIBBLE_FIRST = ELEMENTS["nf4"], ELEMENTS["pk_int4"]


class _Config(Root):
    harmless = (
        "bnb_4bit_compute_dtype",  # the model's dtype decides
        *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "llm_int8_threshold"),
    )
    load_in_8bit: Off = None
    load_in_4bit: Literal[True] = True
    bnb_4bit_quant_type: Literal["nf4"]
    bnb_4bit_quant_storage: Literal["uint8"] = "uint8"
    bnb_4bit_use_double_quant: Flag = False  # each layer's state says so too
    llm_int8_skip_modules: Names = None


class _State(Section):
    harmless = ("dtype",)
    quant_type: Literal["nf4"]
    shape: list[StrictInt]
    blocksize: PositiveInt
    nested_blocksize: PositiveInt | None = None
    nested_dtype: Literal["float32"] = "float32"
    nested_offset: FiniteFloat | None = None


class BitsAndBytes(Reader):
    parts = ("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map", _STATE)

    def __init__(self, config: Config) -> None:
        self._config = _Config.parse(config)

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        (n, k), state = base.matrix_shape(stored, shape), _state(stored)
        if tuple(state.shape) != (n, k):
            raise ValueError(f"{stored.key(_STATE)} has the shape {tuple(state.shape)}; expected {(n, k)}")
        table = stored.take("weight.quant_map", (torch.float32,), (16,))
        if not table.equal(_NF4.decode(torch.arange(16, device=table.device), table.dtype)):
            raise UnsupportedError(f"{stored.key('weight.quant_map')} is not NF4's table, which is not supported")
        data = stored.take("weight", (torch.uint8,), (_NF4.bytes_for(n * k),))
        codes = _HIGH_NIBBLE_FIRST.unpack(data, n * k).view(n, k)
        # A block that runs on into the next row becomes smaller ones with the same scale.
        width = math.gcd(state.blocksize, k)
        blocks = torch.arange(n * k // width, device=data.device) // (state.blocksize // width)
        scales = _scales(stored, state, ceil_div(n * k, state.blocksize))[blocks].view(n, k // width)
        return Weight(QuantTensor(_NF4.pack(codes), scales, element=_NF4.name, block=(1, width), shape=(n, k)))

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        skipped = self._config.llm_int8_skip_modules or ("lm_head",)
        return None if any(f".{each}." in f".{name}." for each in skipped for name in stored.names) else SCHEMES["nf4"]


def _state(stored: Stored) -> _State:
    text = stored.take(_STATE, (torch.uint8,), stored.header(_STATE).shape)
    try:
        given = json.loads(bytes(text.flatten().tolist()))
    except ValueError as error:
        raise ValueError(f"{stored.key(_STATE)} is unreadable; expected JSON text") from error
    return _State.parse(given, stored.key(_STATE))


def _scales(stored: Stored, state: _State, count: int) -> torch.Tensor:
    if state.nested_blocksize is None:
        return stored.scales("weight.absmax", (count,))
    codes = stored.take("weight.absmax", (torch.uint8,), (count,))
    table = stored.take("weight.nested_quant_map", (torch.float32,), (256,))
    outer = stored.take("weight.nested_absmax", (torch.float32,), (ceil_div(count, state.nested_blocksize),))
    offset = base.needed(f"{stored.key(_STATE)}.nested_offset", state.nested_offset)
    return table[codes.int()] * outer[torch.arange(count, device=outer.device) // state.nested_blocksize] + offset
