"""Experts that are read in batches, against the values that the test's own packers stand for."""

import checkpoint_files as files
import numpy as np
import pytest
import torch

from ck_bquant.checkpoints import batches
from ck_bquant.checkpoints.errors import UnsupportedError
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.layers import Builder, ExpertsShape
from ck_bquant.checkpoints.readers import reader_for
from ck_bquant.formats.activations import ACTIVATIONS
from ck_bquant.nn.dense_experts import ExpertsLayout

EXPERTS, HIDDEN = 5, 128
FP8 = {"quant_method": "fp8"}
MX = {"dtype": "fp4", "scale_format": "e8m0", "qscheme": "per_group", "group_size": 32}
FORMATS = {
    "gptq": (files.gptq(), files.gptq_config()),
    "awq": (files.awq, {"quant_method": "awq", "group_size": 32}),
    "fp8_block": (files.fp8((64, 64)), {**FP8, "weight_block_size": [64, 64]}),
    "fp8_tensor": (files.fp8((999, 999), "weight_scale"), FP8),
    "mxfp4": (files.mxfp4, files.quark_config(**MX)),
}


def read(packer_for, config, width, change=None):
    """Checks the values, and returns the experts and how often the reader ran."""
    shape = ExpertsShape(EXPERTS, width, HIDDEN, ExpertsLayout(False, ACTIVATIONS["swiglu"], False), False)
    rng, reader, stored, values, calls = np.random.default_rng(width), reader_for(config), {}, {}, []
    for key in np.ndindex(EXPERTS, 3):
        index, name = key[0], shape.projections[key[1]]
        parts, values[key] = packer_for(index)(rng, *shape.of(name))
        parts = {part: torch.as_tensor(tensor) for part, tensor in parts.items()}
        stored[index, name] = Stored.of(f"experts.{index}.{name}", change(index, parts) if change else parts)
    weight = reader.weight
    reader.weight = lambda *arguments: calls.append(arguments) or weight(*arguments)
    experts = Builder(reader, "checkpoint").listed_experts(stored, shape)
    for index in range(EXPERTS):
        found = (*experts.gate_up[index].dequantize().chunk(2), experts.down[index].dequantize())
        for place, matrix in enumerate(found):
            torch.testing.assert_close(matrix, torch.tensor(values[index, place]).float(), atol=0, rtol=1e-6)
    return experts, len(calls)


@pytest.mark.parametrize("width", [40, 64, 96, 128])
@pytest.mark.parametrize("name", FORMATS)
def test_every_value_is_in_its_place(name, width, monkeypatch):
    if name == "mxfp4" and width % 32:
        pytest.skip("the packer needs whole blocks")
    monkeypatch.setattr(batches, "_MOST_CODES", 4 * width * HIDDEN)
    packer, config = FORMATS[name]
    _, calls = read(lambda index: packer, config, width)
    if width % 64 == 0:
        assert calls == 3 + 2


def test_each_expert_keeps_its_input_scale():
    def with_scale(index, parts):
        return {**parts, "input_scale": torch.tensor(index + parts["weight"].shape[1] / 256)}

    config = {**FP8, "activation_scheme": "static"}
    experts, calls = read(lambda index: FORMATS["fp8_tensor"][0], config, 64, with_scale)
    assert experts.gate_up_input_scale.tolist() == [0.5, 1.5, 2.5, 3.5, 4.5] and calls == 2
    assert experts.down_input_scale.tolist() == [0.25, 1.25, 2.25, 3.25, 4.25]


def test_an_expert_with_a_rule_of_its_own_is_read_by_it():
    config = files.gptq_config(dynamic={r"experts\.3\.": {"checkpoint_format": "gptq_v2"}})
    read(lambda index: files.gptq(version=2 if index == 3 else 1), config, 64)


def test_zeros_that_only_later_experts_have(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_CODES", 1)
    read(lambda index: files.gptq(symmetric=index < 2), files.gptq_config(), 64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda index, parts: {**parts, "scales": parts["scales"][index // 4 :]},
            ValueError,
            r"4.gate_proj.scales has",
        ),
        (lambda index, parts: {**parts, "bias": torch.full((1,), index // 4)}, UnsupportedError, r"4.gate_proj.bias"),
    ],
)
def test_a_fault_is_named_by_its_own_expert(change, error, message):
    with pytest.raises(ValueError, match=message) as raised:
        read(lambda index: files.gptq(), files.gptq_config(), 64, change)
    assert raised.type is error
