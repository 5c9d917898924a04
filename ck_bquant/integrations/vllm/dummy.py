"""`--load-format dummy`: random weights, in the scheme that the config gives each layer."""

from dataclasses import replace

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers.base import Activations, Reader, Shape, Weight
from ck_bquant.ops.quantize import quantize
from ck_bquant.tensor import QuantTensor

_INPUT_SCALE = 1 / 32


class Dummy(Reader):
    """It needs no tensors. Layers of one shape and scheme get copies of the same weight."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.made: dict[object, QuantTensor] = {}

    def reads(self, stored: Stored) -> bool:
        return self._reader.declared_scheme(stored) is not None

    def rule_for(self, stored: Stored) -> object:
        return self._reader.rule_for(stored)

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        if (scheme := self._reader.declared_scheme(stored)) is None:
            raise ValueError(f"the config leaves {stored.name} dense; expected all parts of a layer or none")
        if (scheme, shape) not in self.made:
            generator = torch.Generator(stored.device).manual_seed(0)
            values = torch.empty(shape, dtype=stored.dtype, device=stored.device)
            self.made[scheme, shape] = quantize(values.normal_(std=shape[-1] ** -0.5, generator=generator), scheme)
        return Weight(self.made[scheme, shape].map_parts(torch.Tensor.clone))

    def activations(self, stored: Stored) -> Activations:
        scaled = Stored.of(stored.name, {"input_scale": torch.tensor(_INPUT_SCALE, device="cpu")})
        return self._reader.activations(replace(scaled, model_name=stored.model_name, device=stored.device))

    def check_dense(self, stored: Stored) -> None:
        self._reader.check_dense(stored)
