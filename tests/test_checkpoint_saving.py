"""save_pretrained and the commands, and both directions against the compressed-tensors library."""

import copy
import json
import pickle

import architectures
import checkpoint_files as files
import pytest
import torch
import transformers
from checkpoint_files import logit_error, logits, tiny
from safetensors.torch import load_file
from typer.testing import CliRunner

import ck_bquant as ck
from ck_bquant.cli import app

SAVABLE = [name for name in ck.SCHEMES if "e5m2" not in name and name != "nf4"]
E8M0 = torch.float8_e8m0fnu


@pytest.fixture
def library():
    return pytest.importorskip("compressed_tensors")


def weights(model):
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, ck.nn.QuantLinear)}
    return {name: layer.qweight.dequantize() for name, layer in layers.items()}


def decompressed(library, folder):
    """Every quantized weight in `folder`, as the library reads it."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = library.quantization.QuantizationConfig.model_validate(config).config_groups.values()
    group_of = {target: group for group in groups for target in group.targets}
    tensors, found = load_file(folder / "model.safetensors"), {}
    for name in (key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")):
        group = group_of.get(name, group_of["Linear"])
        parts = {key.removeprefix(f"{name}."): tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
        compressor = library.compressors.BaseCompressor.get_value_from_registry(group.format)
        found[name] = compressor.decompress(parts, group)["weight"].float()
    return found


@pytest.mark.parametrize(
    "scheme",
    [
        *SAVABLE,
        ck.Scheme("pk_int4", (4, 32), zero_point=True),
        ck.Scheme("int4", (-1, -1)),
        ck.Scheme("e4m3", (-1, 16), E8M0),
    ],
    ids=str,
)
def test_we_and_the_library_read_what_we_save(scheme, library, tmp_path):
    model = ck.quantize_model(tiny("llama"), scheme)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(weights(ck.from_pretrained(tmp_path)), weights(model), atol=0, rtol=0)
    rounding = 2**-8 if scheme == "nvfp4" else 0  # the library gives those values in bf16
    torch.testing.assert_close(decompressed(library, tmp_path), weights(model), atol=0, rtol=rounding)
    assert logit_error(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16"), model) < 3e-2


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_whole_scales_come_back_whole(family, tmp_path):
    model = ck.quantize_model(tiny(family), "int4_g64_whole", a_quant="int8_row")
    model.save_pretrained(tmp_path)
    loaded = ck.from_pretrained(tmp_path)
    scales = [value.float() for key, value in loaded.state_dict().items() if key.endswith("scales")]
    wholes = [each for each in scales if each.equal(each.round())]
    assert len(wholes) == len(scales) / 2 > 0 and max(each.abs().max() for each in wholes) == 15
    assert logit_error(loaded, model) < 1e-2


def test_a_tied_table_with_one_block_to_a_row_saves(tmp_path):
    model = ck.quantize_model(tiny("tied"), {"embed_tokens": "int4_g64_whole"})
    model.save_pretrained(tmp_path)
    assert logit_error(ck.from_pretrained(tmp_path), model) == 0


def test_transformers_reads_our_experts(library, tmp_path):
    model = ck.quantize_model(tiny("mixtral"), "int4_g32")
    model.save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight_packed" in load_file(tmp_path / "model.safetensors")
    assert logit_error(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model) < 1e-3


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("scheme", ["int4_g32", "mxfp4"])
def test_packed_experts_are_saved_again_as_they_were(architecture, scheme, tmp_path):
    ck.quantize_model(tiny(architecture), scheme).save_pretrained(tmp_path / "first")
    ck.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    first, second = (
        (json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors").keys())
        for folder in (tmp_path / "first", tmp_path / "second")
    )
    assert first == second


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_nvfp4_layers_that_vllm_joins_have_one_global_scale(architecture, tmp_path):
    dense = tiny(architecture).bfloat16()
    for name, weight in dense.named_parameters():
        weight.data *= 3 if "k_proj" in name or ".up_proj" in name else 1
    dense.save_pretrained(tmp_path / "dense")
    loaded = ck.from_pretrained(tmp_path / "dense", scheme="nvfp4")
    converted = ck.quantize_model(copy.deepcopy(dense), "nvfp4")
    loaded.save_pretrained(tmp_path / "loaded")
    converted.save_pretrained(tmp_path / "converted")
    saved, same = (load_file(tmp_path / each / "model.safetensors") for each in ("loaded", "converted"))
    assert saved.keys() == same.keys() and all(saved[key].float().equal(same[key].float()) for key in saved)

    checked = 0
    for first, other in (("k_proj", "q_proj"), ("k_proj", "v_proj"), ("up_proj", "gate_proj")):
        for key in (key for key in saved if key.endswith(f".{first}.weight_global_scale")):
            assert saved[key].equal(saved[key.replace(first, other)]), key
            checked += 1
    assert checked >= 3
    largest = dense.model.layers[0].self_attn.k_proj.weight.abs().max().item()
    assert saved["model.layers.0.self_attn.q_proj.weight_global_scale"].item() == pytest.approx(6 * 448 / largest)


def test_transformers_stops_at_experts_whose_outer_scales_it_would_drop(library, tmp_path):
    model = ck.quantize_model(tiny("qwen3_moe"), "nvfp4")
    model.save_pretrained(tmp_path)
    assert logit_error(ck.from_pretrained(tmp_path), model) == 0
    with pytest.raises(ValueError, match=r"ck_bquant\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16", "MXFP8"]
)
def test_we_read_what_the_library_saves(preset, library, tmp_path):
    config = files.CONFIGS["llama"]()
    config.hidden_size, config.head_dim, config.intermediate_size = 128, 32, 256
    torch.manual_seed(0)
    model, quantization = transformers.AutoModelForCausalLM.from_config(config), library.quantization
    recipe = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, recipe)
    expected = {}
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            layer.weight_scale.data = 2.0 ** torch.randint(-9, -6, layer.weight_scale.shape)
            layer.weight_zero_point.data.zero_()
            if not scheme.weights.symmetric:
                layer.weight_zero_point.data.random_(-8, 8)
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.25)
                layer.input_zero_point.data.zero_()
            arguments = layer.weight, layer.weight_scale, layer.weight_zero_point, scheme.weights
            expected[name] = quantization.fake_quantize(*arguments).detach()
    compressor = library.compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded = ck.from_pretrained(tmp_path)
    torch.testing.assert_close(weights(loaded), expected, atol=0, rtol=0)
    inputs = {"W8A8": "int8_row", "W4A8": "int8_row", "FP8": "fp8_tensor", "FP8_DYNAMIC": "fp8_row"}
    inputs |= {"FP8_BLOCK": "fp8_g128", "MXFP8": "mxfp8"}
    layer = loaded.model.layers[0].mlp.down_proj
    assert layer.a_quant == ck.SCHEMES.get(inputs.get(preset)) and layer.input_scale == {"FP8": 0.25}.get(preset)


@pytest.mark.parametrize("architecture", files.CONFIGS)
@pytest.mark.parametrize(
    ("scheme", "a_quant"),
    [("int4_g32_zp", None), ("fp8_block", "fp8_g128"), ("fp8_tensor", None), ("mxfp4", "mxfp8"), ("nvfp4", "nvfp4")],
)
def test_round_trip(architecture, scheme, a_quant, tmp_path):
    model = ck.quantize_model(tiny(architecture), scheme, a_quant=a_quant, skip=())
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    loaded = ck.from_pretrained(tmp_path / "first")
    loaded.save_pretrained(tmp_path / "second")
    assert logit_error(loaded, model) < 1e-3
    assert logits(ck.from_pretrained(tmp_path / "second")).equal(logits(loaded))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_saving_over_the_folder_that_was_loaded(device, tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    model = ck.from_pretrained(tmp_path, scheme="int4_g32", device_map=device, dtype=torch.float16)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert logits(model).equal(expected) and logits(ck.from_pretrained(tmp_path, device_map=device)).equal(expected)


def test_static_scales_survive(tmp_path):
    packer = files.fp8((1000, 1000), "weight_scale", input_scale=0.004)
    folder, _ = files.write(tmp_path, "mixtral", packer, {"quant_method": "fp8", "activation_scheme": "static"})
    model = ck.from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    assert logits(ck.from_pretrained(tmp_path / "saved")).equal(logits(model))


def test_mixed_schemes(tmp_path):
    model = ck.quantize_model(tiny("mixtral"), "mxfp4", skip=("lm_head", "self_attn"))
    ck.quantize_model(model.model.layers[0].self_attn, "int8_row", a_quant="int8_row", skip="o_proj")
    model.save_pretrained(tmp_path)
    assert logits(ck.from_pretrained(tmp_path)).equal(logits(model))


@pytest.mark.parametrize("change", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), ck.fuse])
def test_a_copied_or_fused_model_saves(change, tmp_path):
    model = ck.quantize_model(tiny("llama"), "int4_g32")
    expected = logits(model)
    change(model).save_pretrained(tmp_path)
    assert logits(ck.from_pretrained(tmp_path)).equal(expected)


@pytest.mark.parametrize("part", ["model", "model.layers", None])
def test_a_model_with_a_part_quantized_saves(part, tmp_path):
    model = tiny("llama")
    if part:
        ck.quantize_model(model.get_submodule(part), "int4_g32")
    else:
        model.lm_head = ck.nn.QuantLinear.from_linear(model.lm_head, "int4_g32")
    model.save_pretrained(tmp_path)
    assert logits(ck.from_pretrained(tmp_path)).equal(logits(model))


@pytest.mark.parametrize("architecture", ["BertForMaskedLM", "NomicBertForMaskedLM"])
def test_a_tied_bias_and_weights_that_transformers_splits(architecture, tmp_path):
    kind = getattr(transformers, architecture)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind(kind.config_class(vocab_size=99, **sizes)).save_pretrained(tmp_path / "dense")
    model = ck.from_pretrained(tmp_path / "dense", scheme="fp8_row")
    model.save_pretrained(tmp_path / "saved")
    assert logits(ck.from_pretrained(tmp_path / "saved")).equal(logits(model))


@pytest.mark.parametrize(
    "architecture",
    ["LagunaForCausalLM", "Ernie4_5_VLMoeForConditionalGeneration", "UnlimitedOcrForConditionalGeneration"],
)
@pytest.mark.filterwarnings("ignore::ck_bquant.nn.UnquantizedWarning")
def test_models_whose_files_have_other_names_reload(architecture):
    assert architectures.check(getattr(transformers, architecture))[0] == "right"


def test_a_dense_model_with_the_same_config_stays_dense(tmp_path):
    dense = tiny("llama")
    ck.quantize_model(transformers.LlamaForCausalLM(dense.config), "int4_g32").save_pretrained(tmp_path)
    assert "quantization_config" not in dense.config.to_dict()


@pytest.mark.parametrize(
    ("scheme", "a_quant", "named"),
    [
        ("mxfp8_e5m2", None, "e5m2 weights"),
        (ck.Scheme("e4m3fnuz", (1, -1)), None, "e4m3fnuz weights"),
        (ck.Scheme("e2m1", (1, 16)), None, "neither MXFP4"),
        ("mxfp8", "mxfp8_e5m2", "e5m2 activations"),
        (None, None, "act-order"),
    ],
)
def test_what_the_format_lacks_is_refused_before_anything_is_written(scheme, a_quant, named, tmp_path):
    if scheme:
        model = ck.quantize_model(tiny("llama"), scheme, a_quant=a_quant)
    else:
        model = ck.from_pretrained(files.write(tmp_path, "llama", files.gptq(act_order=True), files.gptq_config())[0])
    with pytest.raises(ValueError, match=f"q_proj .*{named}"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])


def test_the_command_may_quantize_only_the_embeddings(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "dense")
    result = run("quantize", tmp_path / "dense", "--out", tmp_path / "out", "--scheme", "embed_tokens=int8_row")
    assert result.exit_code == 0, result.output
    assert isinstance(ck.from_pretrained(tmp_path / "out").get_input_embeddings(), ck.nn.QuantEmbedding)


def test_the_commands(tmp_path):
    dense, out = tmp_path / "dense", tmp_path / "out"
    tiny("qwen3_moe").save_pretrained(dense)
    files.save_tokenizer(dense)
    schemes = ("--scheme", "fp8_row", "--scheme", "o_proj=mxfp8", "--a-quant", "fp8_row")
    result = run("quantize", dense, "--out", out, *schemes, "--dtype", "bf16")
    assert result.exit_code == 0 and "Quantizing: 100%" in result.stderr, result.output
    attention = ck.from_pretrained(out).model.layers[0].self_attn
    assert (attention.q_proj.qweight.block, attention.o_proj.qweight.block) == ((1, -1), (1, 32))

    asking = ("--prompt", "w5", "--max-new-tokens", "4")
    direct, saved = run("generate", dense, *schemes, *asking), run("generate", out, *asking)
    assert saved.exit_code == 0 and saved.stdout == direct.stdout and saved.stdout.startswith("w"), saved.output

    before = {file: file.read_bytes() for file in out.iterdir()}
    for arguments, message in [
        (("quantize", dense, "--out", out), "new or empty folder"),
        (("quantize", out, "--out", tmp_path / "new"), "already quantized"),
        (("quantize", dense, "--out", tmp_path / "new", "--scheme", "mxfp8_e5m2"), "e5m2"),
        (("generate", out, "--scheme", "mxfp4"), "already quantized"),
        (("generate", out, "--a-quant", "fp3"), "a_quant"),
    ]:
        result = run(*arguments)
        assert result.exit_code == 1 and isinstance(result.exception, SystemExit) and message in result.stderr
    assert before == {file: file.read_bytes() for file in out.iterdir()} and not (tmp_path / "new").exists()
