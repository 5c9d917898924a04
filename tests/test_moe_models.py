"""QuantExperts and quantize_model, against transformers' own experts on dequantized weights."""

import copy
import pickle

import pytest
import torch
import transformers
from architectures import differs, logits, twin_of
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import ck_bquant as ck
from ck_bquant.nn import QuantExperts, QuantLinear, UnquantizedWarning

pytestmark = pytest.mark.filterwarnings("error::ck_bquant.nn.UnquantizedWarning", "ignore:skip has")

EXPERTS, TOP_K, HIDDEN = 8, 2, 64
SKIP = ("lm_head", "o_a_proj", "*_hc", "hc_head", "position_bias")  # DeepSeek-V4's are no plain linear layers
SIZES = {
    **{"vocab_size": 99, "hidden_size": HIDDEN, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": TOP_K, "initializer_range": 0.1},
}
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 32},
    "deepseek_v3": {
        **{"n_routed_experts": EXPERTS, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "n_group": 2},
        **{"topk_group": 1, "q_lora_rank": 32, "kv_lora_rank": 32},
    },
    "granitemoe": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},
    "deepseek_v4": {
        **{"n_routed_experts": EXPERTS, "moe_intermediate_size": 96, "swiglu_limit": 1.0, "num_key_value_heads": 1},
        **{"head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "index_n_heads": 2},
        "mlp_layer_types": ["moe", "moe"],
    },
    "minimax_m3_vl_text": {
        **{"num_local_experts": EXPERTS, "head_dim": 16, "rotary_dim": 8, "swiglu_limit": 1.0, "swiglu_alpha": 1.3},
        **{"dense_intermediate_size": 32, "shared_intermediate_size": 32, "bos_token_id": 0, "eos_token_id": 0},
    },
    "nemotron_h": {
        **{"n_routed_experts": EXPERTS, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
        **{"layers_block_type": ["attention", "moe"], "head_dim": 16},
    },
    "llama4_text": {"num_local_experts": EXPERTS, "head_dim": 16, "intermediate_size_mlp": 32},
}
# The GPU compiles kernels for each family's sizes, so it gets one family of each layout.
PLACED = [
    *((family, "cpu") for family in FAMILIES if family != "llama4_text"),
    *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in ("qwen3_moe", "gpt_oss", "nemotron_h")),
]


def tiny(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES.get(family, {}), **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def modules_of(model, kind):
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def quantized_and_reference(model):
    dense = copy.deepcopy(model).float()
    return ck.quantize_model(model, "int4_g32", skip=SKIP), twin_of(model, dense)


def error(out, expected):
    return ((out.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("family", "device"), PLACED)
@torch.no_grad()
def test_experts_match_transformers_under_each_routing(family, device):
    model, reference = quantized_and_reference(tiny(family).to(device, torch.bfloat16))
    name, experts = modules_of(model, QuantExperts).popitem()
    tokens = 40
    x, weights = (5 * torch.randn(tokens, HIDDEN)).bfloat16().to(device), torch.rand(tokens, TOP_K).to(device)
    even = torch.arange(tokens * TOP_K).view(tokens, TOP_K) % EXPERTS
    skewed = torch.multinomial(0.4 ** torch.arange(EXPERTS).expand(tokens, -1), TOP_K)
    for ids in (even, skewed, torch.full_like(even, 3)):
        out = experts(x, ids.to(device), weights)
        assert out.dtype == torch.bfloat16
        assert error(out, reference.get_submodule(name)(x.float(), ids.to(device), weights)) < 1e-2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_has_the_logits_and_gradients_of_its_dequantized_twin(family):
    model, reference = quantized_and_reference(tiny(family))
    assert not [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
    tokens = torch.arange(3, 21).view(2, 9)
    outputs = [each(tokens, labels=tokens) for each in (model, reference)]
    assert error(outputs[0].logits, outputs[1].logits) < 1e-3
    for output in outputs:
        output.loss.backward()
    assert error(*(each.get_input_embeddings().weight.grad for each in (model, reference))) < 1e-3
    assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2, do_sample=False).shape == (2, 11)


@pytest.mark.parametrize(
    ("function", "activation"), [("gelu", "geglu"), ("gelu_new", "geglu_tanh"), ("gelu_pytorch_tanh", "geglu_tanh")]
)
def test_the_activation_is_the_models(function, activation):
    model = ck.quantize_model(tiny("mixtral", hidden_act=function), "int4_g32")
    assert {layer.activation for layer in modules_of(model, QuantExperts).values()} == {activation}


@pytest.mark.parametrize("family", ["deepseek_v4", "minimax_m3_vl_text"])
def test_a_models_own_limits_run_in_moe(family):
    layers = modules_of(quantized_and_reference(tiny(family))[0], QuantExperts).values()
    assert {(type(each), each.activation.partition(",")[0]) for each in layers} == {(QuantExperts, "swiglu(limit=1.0")}


@torch.no_grad()
def test_llama_4_gives_its_experts_each_token_once():
    model, reference = quantized_and_reference(tiny("llama4_text"))
    model, shapes = pickle.loads(pickle.dumps(model)), []
    experts = modules_of(model, QuantExperts).popitem()[1]
    experts.register_forward_hook(lambda module, inputs, output: shapes.append([each.shape for each in inputs]))
    tokens = torch.arange(3, 12)[None]
    assert error(model(tokens).logits, reference(tokens).logits) < 1e-3
    assert shapes == [[(9, HIDDEN), (9, TOP_K), (9, TOP_K)]]


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.PReLU())),
        ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.Dropout(0.5))),
        ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.Softmax(dim=0))),
        ("mixtral", lambda experts: experts.register_forward_hook(lambda *_: None)),
        ("mixtral", lambda experts: setattr(experts, "forward", lambda x, ids, weights: x)),
    ],
)
def test_experts_that_compute_something_else_are_left_and_named(family, change):
    model = tiny(family)
    change(model.model.layers[0].mlp.experts)
    with pytest.warns(UnquantizedWarning, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        ck.quantize_model(model, "int4_g32")
    assert list(modules_of(model, QuantExperts)) == ["model.layers.1.mlp.experts"]


@pytest.mark.parametrize("is_declared", [False, True])
def test_experts_with_a_norm_that_has_no_weights_are_left_and_named(is_declared):
    model = tiny("mixtral")
    block = model.model.layers[0].mlp

    @use_experts_implementation(**({"has_post_expert_norm": True} if is_declared else {}))
    class Normed(type(block.experts)):
        def forward(self, hidden_states, top_k_index, top_k_weights):
            return torch.rms_norm(super().forward(hidden_states, top_k_index, top_k_weights), [HIDDEN])

    normed = Normed(model.config)
    normed.load_state_dict(block.experts.state_dict())
    block.experts = normed
    with pytest.warns(UnquantizedWarning, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        ck.quantize_model(model, "int4_g32")
    assert block.experts is normed


def test_muse_sparks_experts_keep_their_norm():
    muse = pytest.importorskip("transformers.models.muse_spark.modeling_muse_spark")
    sizes = {"hidden_size": 128, "moe_intermediate_size": 32, "num_local_experts": EXPERTS}
    block = torch.nn.ModuleDict({"experts": muse.MuseSparkExperts(transformers.MuseSparkTextConfig(**sizes))})
    with pytest.warns(UnquantizedWarning, match=r"experts\.gate_up_proj"):
        ck.quantize_model(block, "int4_g32")
    assert not modules_of(block, QuantExperts)


@pytest.mark.parametrize(
    ("family", "attribute", "value"),
    [("mixtral", "act_fn", ACT2FN["relu"]), ("gpt_oss", "limit", 1.0), ("nemotron_h", "act_fn", ACT2FN["silu"])],
)
def test_experts_keep_any_activation(family, attribute, value):
    model = tiny(family)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            setattr(module, attribute, value)
    model, reference = quantized_and_reference(model)
    assert modules_of(model, QuantExperts) and not differs(pickle.loads(pickle.dumps(model)), reference)


@pytest.mark.parametrize("family", ["deepseek_v4", "minimax_m3_vl_text", "nemotron_h", "llama4_text", "granitemoe"])
def test_experts_of_each_kind_are_quantized_as_they_load_and_are_saved(family, tmp_path):
    tiny(family).save_pretrained(tmp_path / "dense")
    model = ck.from_pretrained(tmp_path / "dense", scheme="int4_g32", skip=SKIP)
    model.save_pretrained(tmp_path / "saved")
    assert modules_of(model, QuantExperts) and not differs(model, quantized_and_reference(tiny(family))[1])
    assert logits(ck.from_pretrained(tmp_path / "saved")).equal(logits(model))
    if family == "llama4_text":
        assert (
            error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model)) < 1e-3
        )


@pytest.mark.parametrize("family", ["deepseek_v4", "nemotron_h", "llama4_text"])
@torch.no_grad()
def test_experts_of_each_kind_compile_whole(family):
    experts = modules_of(quantized_and_reference(tiny(family))[0], QuantExperts).popitem()[1]
    x = torch.randn(2 * EXPERTS, HIDDEN)
    routing = () if family == "llama4_text" else (torch.randint(EXPERTS, (len(x), TOP_K)), torch.rand(len(x), TOP_K))
    compiled = torch.compile(lambda *inputs: experts(*inputs), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, *routing), experts(x, *routing))


def test_skip_leaves_experts_and_a_quant_reaches_every_layer():
    model = ck.quantize_model(tiny("mixtral"), "mxfp4", a_quant="mxfp8", skip=["layers.0.mlp.experts.*_proj"])
    assert list(modules_of(model, QuantExperts)) == ["model.layers.1.mlp.experts"]
    assert {layer.a_quant for layer in modules_of(model, QuantLinear | QuantExperts).values()} == {ck.SCHEMES["mxfp8"]}
    with pytest.warns(UnquantizedWarning, match="experts: already quantized in another way"):
        ck.quantize_model(model, "mxfp4", a_quant="fp8_row")


def test_a_router_that_is_a_linear_layer_stays_dense():
    block = torch.nn.ModuleDict(
        {"gate": torch.nn.Linear(32, 4), "experts": torch.nn.Sequential(torch.nn.Linear(32, 8))}
    )
    model = torch.nn.ModuleDict({"block": block, "gate": torch.nn.Linear(32, 4)})
    assert list(modules_of(ck.quantize_model(model, "int4_g32"), QuantLinear)) == ["block.experts.0", "gate"]


@torch.no_grad()
def test_experts_survive_casts_copies_and_state_dicts():
    first, second = modules_of(ck.quantize_model(tiny("gpt_oss"), "int4_g32_zp"), QuantExperts).values()
    inputs = torch.randn(5, HIDDEN), torch.randint(EXPERTS, (5, TOP_K)), torch.rand(5, TOP_K)
    expected = first(*inputs)
    assert not torch.equal(second(*inputs), expected)
    second.load_state_dict(first.state_dict())
    for other in (second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert torch.equal(other(*inputs), expected)
    assert torch.equal(second.half().down.dequantize(), first.down.dequantize())
