"""After `warm`, no call needs a kernel that has not been compiled. A stand-in for the GPU lists them."""

import pytest
import torch
import wave_model

import ck_bquant as ck
from ck_bquant.formats.activations import ACTIVATIONS
from ck_bquant.gpu.target import Target
from ck_bquant.nn import QuantExperts, QuantLinear
from ck_bquant.nn.dense_experts import ExpertsLayout
from ck_bquant.nn.routed_experts import TorchActivation

MAX_TOKENS = 200
TOKENS = [1, 2, 3, 5, 16, 17, 40, 64, 65, 100, 132, 133, 171, MAX_TOKENS]


@pytest.fixture
def bound():
    machine = wave_model.Recorder(Target.named("sm_90a"))
    with wave_model.running_cpu_tensors(machine), torch.no_grad():
        yield machine.instances


def weight(*shape):
    scales = torch.ones(*shape[:-2], shape[-2] // 128, shape[-1] // 128)
    return ck.QuantTensor(torch.zeros(shape, dtype=torch.uint8), scales, element="e4m3", block=(128, 128))


def rows(tokens):
    return torch.zeros(tokens, 256, dtype=torch.bfloat16)


FOR_ENGINES = {"expert_map": torch.arange(-1, 8), "weights_on_input": True, "activation": "swiglu(limit=3)"}
STATIC = {"a_quant": "fp8_tensor", "gate_up_input_scale": torch.ones(8), "down_input_scale": torch.ones(())}


@pytest.mark.parametrize(
    "options",
    [*({"a_quant": each} for each in (None, "fp8_g128", "mxfp8", "fp8_tensor")), FOR_ENGINES, FOR_ENGINES | STATIC],
)
def test_experts(options, bound):
    block = torch.nn.Module()
    block.experts, block.router = (
        QuantExperts(weight(8, 256, 256), weight(8, 256, 128), **options),
        torch.nn.Module(),
    )
    with pytest.raises(ValueError, match=r"top_k is None.* in experts"):
        ck.warm(block, MAX_TOKENS)
    block.router.top_k = 3
    ck.warm(block, MAX_TOKENS)
    warmed = set(bound)
    for tokens in TOKENS:
        block.experts(rows(tokens), torch.zeros(tokens, 3, dtype=torch.int64), torch.ones(tokens, 3))
    assert any(instance.name.startswith("moe_dispatch") for instance in warmed)
    assert bound == warmed


@pytest.mark.parametrize("kind", ["activation", "static", "presorted"])
def test_experts_of_other_kinds(kind, bound):
    activation = TorchActivation("tanh", torch.tanh) if kind == "activation" else ACTIVATIONS["relu"]
    layout, stacks = ExpertsLayout(False, activation, kind == "presorted"), (weight(8, 128, 256), weight(8, 256, 128))
    a_quant, scales = ("fp8_tensor", (torch.ones(8), torch.ones(8))) if kind == "static" else (None, None)
    experts = layout.quantized(stacks, (None, None), a_quant, torch.bfloat16, scales)
    ck.warm(experts, MAX_TOKENS, top_k=3)
    warmed = set(bound)
    for tokens in TOKENS:
        routed = rows(tokens), torch.zeros(tokens, 3, dtype=torch.int64), torch.ones(tokens, 3)
        experts(*((rows(8 * tokens),) if kind == "presorted" else routed))
    assert warmed and bound == warmed


class Attention(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            QuantLinear(weight(256, 256), **options) for _ in range(4)
        )

    def forward(self, x):
        return self.q_proj(x), self.k_proj(x), self.v_proj(x), self.o_proj(x)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": torch.ones(256), "dtype": torch.bfloat16},
        {"a_quant": "mxfp8"},
        {"a_quant": "fp8_tensor", "input_scale": torch.ones(1)},
    ],
)
def test_linear_layers_fused_or_not(options, bound):
    model = ck.fuse(Attention(**options))
    ck.warm(model, MAX_TOKENS)
    warmed = set(bound)
    for tokens in TOKENS:
        model(rows(tokens))
    assert warmed
    assert bound == warmed
