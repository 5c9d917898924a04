"""A checkpoint that is not quantized: each weight is quantized as it is read."""

import torch

from ck_bquant.base.checks import check_finite
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers.base import Reader, Shape, Weight, swapped
from ck_bquant.formats import ACTIVATION_DTYPES, ELEMENTS
from ck_bquant.nn.siblings import quantize_beside
from ck_bquant.ops.quantize import quantize
from ck_bquant.scheme import Scheme
from ck_bquant.tensor_ops.regions import stack


class Dense(Reader):
    has_embeddings = True

    def reads(self, stored: Stored) -> bool:
        return "weight" in stored

    def loaded_bytes(self, stored: Stored) -> int:
        # One more bit for each weight covers the scales and zeros of every named scheme.
        return ELEMENTS[scheme_of(stored).element].bytes_for(count := stored.header("weight").numel()) + count // 8

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        values = dense_weight(stored, shape)
        if values.ndim == 2:
            siblings = (each.files.read(each.keys["weight"]).to(stored.dtype) for each in stored.siblings)
            return Weight(quantize_beside(values, scheme_of(stored), siblings))
        return Weight(stack([quantize(expert, scheme_of(stored)) for expert in values]))

    def rule_for(self, stored: Stored) -> object:
        return stored.scheme

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        return stored.scheme


def scheme_of(stored: Stored) -> Scheme:
    assert stored.scheme is not None
    return stored.scheme


def dense_weight(stored: Stored, shape: Shape) -> torch.Tensor:
    values = stored.take(
        "weight", (*ACTIVATION_DTYPES, torch.float64), swapped(shape) if stored.is_transposed else shape
    )
    values = values.to(stored.dtype)
    check_finite(stored.key("weight"), values)
    return values.mT if stored.is_transposed else values
