"""from_pretrained on small checkpoints, against dense models that hold the same values."""

import re
import subprocess
import sys
from pathlib import Path

import checkpoint_files as files
import numpy as np
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from checkpoint_files import gptq, gptq_config, logit_error, logits, quark_config, rewrite, tiny, write

import ck_bquant as ck
from ck_bquant.checkpoints.separate_experts import SeparateExperts

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
QUARK_PARTS = ("weight", "weight_zero_point", "weight_scale")
GROUPS = {"qscheme": "per_group", "group_size": 32, "ch_axis": -1}
WHOLE = (1000, 1000)
FORMATS = {
    "gptq": (gptq(), gptq_config()),
    "gptq_v2": (gptq(version=2), gptq_config(checkpoint_format="gptq_v2")),
    "gptq_rows": (gptq(group=1000, symmetric=True), gptq_config(group_size=-1, sym=True, desc_act=True)),
    "gptq_act_order": (gptq(act_order=True), gptq_config(desc_act=True)),
    "gptq_int8": (files.gptq_int8, gptq_config(bits=8, group_size=-1, sym=True)),
    "awq": (files.awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "fp8_block": (files.fp8((64, 64)), {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "fp8_e8m0": (files.fp8((64, 64), as_bytes=True), {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    "fp8_tensor": (files.fp8(WHOLE, "weight_scale", squeeze=True), {"quant_method": "fp8"}),
    "quark_uint4": (files.along_n(QUARK_PARTS), quark_config(dtype="uint4", **GROUPS)),
    "quark_int4": (files.along_n(QUARK_PARTS, offset=8), quark_config(dtype="int4", **GROUPS)),
    "quark_fp8": (
        files.fp8((1, 1000), "weight_scale", squeeze=True),
        quark_config(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=0),
    ),
    "quark_mxfp4": (files.mxfp4, quark_config(dtype="fp4", scale_format="e8m0", **GROUPS)),
}


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name, architecture, tmp_path):
    folder, reference = write(tmp_path, architecture, *FORMATS[name])
    model, info = ck.from_pretrained(folder, a_quant=None, output_loading_info=True)
    assert logit_error(model, reference) < 1e-3 and not info["unexpected_keys"]
    layer = model.model.layers[0]
    assert isinstance(layer.self_attn.q_proj, ck.nn.QuantLinear) and type(model.lm_head) is torch.nn.Linear
    if architecture == "mixtral":
        assert isinstance(layer.mlp.experts, SeparateExperts if name == "gptq_act_order" else ck.nn.QuantExperts)


@pytest.mark.parametrize("device", DEVICES)
def test_a_device_a_dtype_and_config_overrides(device, tmp_path):
    folder, reference = write(tmp_path, "qwen3_moe", *FORMATS["gptq"])
    options = {"attn_implementation": "eager", "use_cache": False}
    model = ck.from_pretrained(folder, device_map=device, dtype=torch.float16, **options)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    assert logit_error(model, reference) < 1e-2
    tokens = files.TOKENS.to(device)
    assert model.bfloat16().generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (2, 14)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_a_gpu_reads_the_same_codes_and_scales(name, tmp_path):
    folder, _ = write(tmp_path, "mixtral", *FORMATS[name])
    on_cpu, on_gpu = (ck.from_pretrained(folder, device_map=device).state_dict() for device in ("cpu", "cuda"))
    assert on_cpu.keys() == on_gpu.keys()
    assert all(on_gpu[key].cpu().equal(tensor) for key, tensor in on_cpu.items())


def test_a_layer_keeps_the_hook_that_moves_its_inputs(tmp_path, monkeypatch):
    def add_hooks(model, *args):
        for name in ("self_attn.q_proj", "mlp.experts"):
            add_hook_to_module(model.model.layers[0].get_submodule(name), AlignDevicesHook("cpu"))

    # transformers calls this just before accelerate would add its hooks for several devices.
    monkeypatch.setattr(transformers.MixtralForCausalLM, "set_use_kernels", add_hooks)
    folder, reference = write(tmp_path, "mixtral", *FORMATS["awq"])
    model = ck.from_pretrained(folder)
    assert model.model.layers[0].mlp.experts._hf_hook and logit_error(model, reference) < 1e-3


def test_gpt_oss(tmp_path):
    reference, rng = tiny("gpt_oss"), np.random.default_rng(0)
    reference.save_pretrained(tmp_path)

    def pack(tensors):
        for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
            experts, k, n = tensors.pop(name).shape
            parts, values = files.mxfp4(rng, experts * n, k)
            tensors[f"{name}_blocks"] = torch.tensor(parts["weight"]).view(experts, n, -1, 16)
            tensors[f"{name}_scales"] = torch.tensor(parts["weight_scale"]).view(experts, n, -1)
            reference.get_parameter(name).data = torch.tensor(values).float().view(experts, n, k).mT.contiguous()

    rewrite(tmp_path, pack, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    model, info = ck.from_pretrained(tmp_path, output_loading_info=True)
    assert model.model.layers[0].mlp.experts.down.element == "e2m1" and not info["unexpected_keys"]
    assert logit_error(model, reference) < 1e-3


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "fp8", "activation_scheme": "static"},
        quark_config({"dtype": "fp8_e4m3", "qscheme": "per_tensor"}, dtype="fp8_e4m3", qscheme="per_tensor"),
    ],
)
def test_static_input_scales(config, tmp_path):
    folder, reference = write(tmp_path, "mixtral", files.fp8(WHOLE, "weight_scale", input_scale=0.004), config)
    model, x = ck.from_pretrained(folder), torch.randn(5, 64)
    rounded = (x / 0.004).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.004
    name = "model.layers.0.self_attn.q_proj"
    torch.testing.assert_close(model.get_submodule(name)(x), reference.get_submodule(name)(rounded), atol=1e-3, rtol=0)
    assert model.model.layers[0].mlp.experts.down_input_scale.tolist() == pytest.approx([0.004] * 3)
    experts = ck.from_pretrained(folder, a_quant="fp8_row").model.layers[0].mlp.experts
    assert isinstance(experts, ck.nn.QuantExperts) and experts.a_quant == ck.SCHEMES["fp8_row"]


@pytest.mark.parametrize("assign", [False, True])
def test_static_experts_load_a_state_dict_that_has_them_as_linear_layers(assign, tmp_path, monkeypatch):
    """As release 0.1.0 wrote it."""
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    folder, _ = write(tmp_path, "mixtral", files.fp8(WHOLE, "weight_scale", input_scale=0.01), config)
    with monkeypatch.context() as patch:
        patch.setattr("ck_bquant.checkpoints.layers._can_stack", lambda *both: False)
        patch.setattr("ck_bquant.checkpoints.batches._ROWS_IN_WORDS", 1000)
        listed = ck.from_pretrained(folder)
    state, model = listed.state_dict(), ck.from_pretrained(folder)
    for key, tensor in state.items():
        if ".experts.1." in key and key.endswith(("scales", "input_scale")):
            tensor.mul_(2)
    listed.load_state_dict(state)
    model.load_state_dict(state, assign=assign)
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, listed))
    inputs = torch.randn(9, 64), torch.randint(3, (9, 2)), torch.rand(9, 2)
    assert isinstance(ours, ck.nn.QuantExperts) and isinstance(theirs, SeparateExperts)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("gate_differs", [False, True])
def test_experts_each_use_their_own_static_scales(gate_differs, tmp_path):
    config = {"quant_method": "fp8", "activation_scheme": "static"}
    folder, reference = write(tmp_path, "mixtral", files.fp8(WHOLE, "weight_scale", input_scale=1.0), config)
    factors = {"w1": 0.002 if gate_differs else 0.001, "w3": 0.001, "w2": 0.0007}  # small enough to clip
    scales = {
        (index, name): torch.tensor(factor * (1 + index)) for index in range(3) for name, factor in factors.items()
    }
    key = "model.layers.0.block_sparse_moe.experts.{}.{}.input_scale"
    rewrite(folder, lambda tensors: tensors.update({key.format(*at): scale for at, scale in scales.items()}))
    ck.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    experts, dense = (each.model.layers[0].mlp.experts for each in (ck.from_pretrained(tmp_path / "saved"), reference))
    assert isinstance(experts, SeparateExperts if gate_differs else ck.nn.QuantExperts)

    def product(row, weight, scale):
        rounded = (row / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        return weight @ (row + (rounded - row).detach())

    def expert(row, index):
        gate, up = dense.gate_up_proj[index].chunk(2)
        gate, up = product(row, gate, scales[index, "w1"]), product(row, up, scales[index, "w3"])
        return product(torch.nn.functional.silu(gate) * up, dense.down_proj[index], scales[index, "w2"])

    x, ids, weights = torch.randn(9, 64, requires_grad=True), torch.randint(-1, 4, (9, 2)), torch.rand(9, 2)
    expected = torch.zeros(9, 64)
    for token, slot in ((ids >= 0) & (ids < 3)).nonzero().tolist():
        expected[token] += weights[token, slot] * expert(x[token], int(ids[token, slot]))
    results = [(out, *torch.autograd.grad(out.sum(), x)) for out in (experts(x, ids, weights), expected)]
    assert all((ours - theirs).norm() < 2e-3 * theirs.norm() for ours, theirs in zip(*results, strict=True))


@pytest.mark.parametrize("pattern", [r"(.*experts\.1\.w[12])\.weight", r"(.*k_proj)\.weight"])
def test_a_partly_quantized_model(pattern, tmp_path):
    folder, reference = write(tmp_path, "mixtral", *FORMATS["awq"], pattern=re.compile(pattern))
    assert logit_error(ck.from_pretrained(folder), reference) < 1e-3


def test_a_base_model_from_a_checkpoint_with_a_head(tmp_path):
    folder, reference = write(tmp_path, "mixtral", *FORMATS["awq"])
    model = ck.from_pretrained(folder, model_class=transformers.AutoModel)
    expected = reference.model(files.TOKENS).last_hidden_state
    torch.testing.assert_close(model(files.TOKENS).last_hidden_state, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("architecture", files.CONFIGS)
@pytest.mark.parametrize(("scheme", "a_quant", "skip"), [("int4_g32_zp", None, None), ("fp8_block", "fp8_g128", ())])
def test_a_scheme_gives_what_quantize_model_gives(architecture, scheme, a_quant, skip, tmp_path):
    tiny(architecture).save_pretrained(tmp_path, max_shard_size="40KB")
    model = ck.from_pretrained(tmp_path, scheme=scheme, a_quant=a_quant, skip=skip, dtype=torch.bfloat16)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    ck.quantize_model(expected, scheme, a_quant=a_quant, skip=("lm_head",) if skip is None else skip)
    assert logits(model).equal(logits(expected)) and repr(model) == repr(expected)


def test_a_pickled_checkpoint(tmp_path):
    model = tiny("llama")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert logits(ck.from_pretrained(tmp_path, scheme="mxfp4")).equal(logits(ck.quantize_model(model, "mxfp4")))


def without(*ends):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if any(end in key for end in ends)]


def with_tensor(key, tensor):
    return lambda tensors: tensors.update({f"model.{key}": tensor})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("q_proj.qzeros"), r"lacks model\.layers\.0\.self_attn\.q_proj\.qzeros"),
        (without("q_proj"), r"lacks model\.layers\.0\.self_attn\.q_proj"),
        (without("model.norm"), r"lacks model\.norm\.weight"),
        (without("experts.2."), r"lacks model\.layers\.0\.block_sparse_moe\.experts\.2\.w1\.qweight"),
        (with_tensor("layers.0.self_attn.q_proj.scales", torch.ones(64, 2)), r"q_proj\.scales has shape \(64, 2\)"),
        (with_tensor("layers.0.self_attn.q_proj.qweight", torch.ones(8, 64)), r"q_proj\.qweight's dtype"),
        (with_tensor("norm.weight", torch.ones(1)), r"norm\.weight has shape \(1,\)"),
        (with_tensor("layers.0.self_attn.q_proj.pre_quant_scale", torch.ones(64)), r"q_proj\.pre_quant_scale"),
        (with_tensor("layers.0.self_attn.q_proj.bias", torch.ones(64)), r"q_proj\.bias"),
        (with_tensor("embed_tokens.scales", torch.ones(2, 99)), "embed_tokens is quantized"),
        (with_tensor("layers.0.self_attn.scales", torch.ones(64)), "self_attn is quantized"),
        (with_tensor("layers.0.block_sparse_moe.experts.3.w1.scales", torch.ones(1)), "only 3 experts"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(change, message, tmp_path):
    folder, _ = write(tmp_path, "mixtral", *FORMATS["gptq"])
    rewrite(folder, change)
    with pytest.raises((TypeError, ValueError), match=message):
        ck.from_pretrained(folder)


def test_a_bias_of_zeros_and_cache_scales_are_passed_over(tmp_path):
    folder, reference = write(tmp_path, "llama", *FORMATS["gptq"])
    rewrite(folder, with_tensor("layers.0.mlp.up_proj.bias", torch.zeros(96)))
    rewrite(folder, with_tensor("layers.0.self_attn.k_proj.k_scale", torch.ones(())))
    assert logit_error(ck.from_pretrained(folder), reference) < 1e-3


def test_bad_arguments(tmp_path):
    folder, _ = write(tmp_path, "llama", *FORMATS["gptq"])
    for place, options, message in [
        (folder, {"scheme": "int4_g32"}, "already quantized"),
        (folder, {"skip": "lm_head"}, "no scheme"),
        (folder, {"a_quant": "fp3"}, "a_quant"),
        (folder, {"tp_plan": "auto"}, "tp_plan"),
        (folder, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "offloading"),
        (tmp_path / "dense", {}, "not quantized"),
    ]:
        with pytest.raises(ValueError, match=message):
            ck.from_pretrained(place, **options)
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        ck.from_pretrained(folder)


@pytest.mark.parametrize("dtype", [torch.float64, "float64", "auto"])
def test_a_dtype_that_layers_cannot_take_is_named(dtype, tmp_path):
    tiny("llama").double().save_pretrained(tmp_path)
    with pytest.raises(TypeError, match=r"^dtype is torch\.float64"):
        ck.from_pretrained(tmp_path, scheme="int4_g32", dtype=dtype)


def test_loading_holds_the_model_a_shard_and_a_layer_at_most():
    command = [sys.executable, "-m", "benchmarks.loading", "--hidden", "1024", "--layers", "6", "--models", "dense"]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
