"""Tiny models in vLLM's engine, against `from_pretrained`."""

import re
import shutil

import checkpoint_files as files
import engine
import pytest
import torch
from cpu_ops import LIST_KERNELS, WRONG_KERNEL
from models import checkpoint, errors, expected_of, gpt_oss, with_unsupported_layer
from stubbed_kernels import STUB

import ck_bquant as ck

pytestmark = [pytest.mark.cpu, pytest.mark.timeout(600)]

TOLERANCE = 1e-4
FP8_TOLERANCE = 0.02  # the last bit of an activation may decide its code
BF16_TOLERANCE = 0.1


def distance(outcome, path, **options):
    """The relative error of the worst position."""
    return distance_from(outcome, ck.from_pretrained(path, dtype=torch.float32, **options))


def distance_from(outcome, model):
    worst = errors(outcome, expected_of(model, engine.REQUESTS)).max()
    print("error:", worst)
    return worst


@pytest.mark.parametrize(
    "kind", ["gptq", "awq", "fp8_b64", "fp8_static", "int4_g32_zp", "int8_row", "quark_mxfp4", "modelopt_nvfp4"]
)
def test_each_format_matches_from_pretrained(tmp_path, kind):
    path = checkpoint(tmp_path, kind)
    outcome = engine.run(path, dtype="float32")
    assert distance(outcome, path) < (FP8_TOLERANCE if kind.startswith(("fp8", "modelopt")) else TOLERANCE)
    assert re.search(r"ck_bquant runs 6 \w+ linear layers, 1 \w+ expert layers\. vLLM runs .*lm_head", outcome.log)
    assert "Attempted to load" not in outcome.log


def test_decode_steps_in_batches(tmp_path):
    path, requests = checkpoint(tmp_path, "int4_g128", "vllm_wide_moe"), engine.mixed_requests([1, 3])
    expected = expected_of(ck.from_pretrained(path, dtype=torch.float32), requests)
    assert errors(engine.run(path, requests=requests, dtype="float32"), expected).max() < TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dense_model_with_biases_and_act_order(tmp_path, ranks):
    path = checkpoint(tmp_path, "act_order", "vllm_dense")
    assert distance(engine.run(path, dtype="float32", tensor_parallel_size=ranks), path) < TOLERANCE


@pytest.mark.parametrize("ranks", [1, 2])
def test_gpt_oss(tmp_path, ranks):
    """Its experts have biases and clamps."""
    outcome = engine.run(gpt_oss(tmp_path), dtype="float32", tensor_parallel_size=ranks)
    assert distance(outcome, tmp_path) < TOLERANCE
    assert "ck_bquant runs 2 e2m1 expert layers" in outcome.log


@pytest.mark.parametrize("architecture", ["vllm_oss", "vllm_llama4"])
def test_dense_stacks_of_experts_are_quantized_as_they_load(tmp_path, architecture):
    """Llama 4's routing weights multiply the input."""
    path = checkpoint(tmp_path, "dense", architecture)
    outcome = engine.run(path, dtype="float32", additional_config={"ck_bquant": {"scheme": "int4_g32"}})
    assert distance(outcome, path, scheme="int4_g32") < TOLERANCE
    assert "2 int4 expert layers" in outcome.log


def test_a_checkpoint_whose_layers_are_fused_already(tmp_path):
    path = checkpoint(tmp_path, "awq", "vllm_fused")
    assert distance(engine.run(path, dtype="float32"), path) < TOLERANCE


def test_bf16_with_quantized_activations(tmp_path):
    path = checkpoint(tmp_path, "int8_row", "vllm_dense", a_quant="int8_row")
    assert distance(engine.run(path, dtype="bfloat16"), path) < BF16_TOLERANCE


def test_a_dense_checkpoint_is_quantized_as_it_loads(tmp_path):
    options = {
        "scheme": {"*.down_proj": "mxfp4", "*.o_proj": "nf4", "*": "int4_g32"},
        "skip": ["lm_head", "layers.1.self_attn.o_proj"],
    }
    path = checkpoint(tmp_path, "dense")
    outcome = engine.run(path, dtype="float32", additional_config={"ck_bquant": options})
    assert distance(outcome, path, **options) < TOLERANCE
    assert "1 o_proj on UnquantizedLinearMethod" in outcome.log


def test_layers_that_the_checkpoint_left_dense_run_on_vllms_method(tmp_path):
    path = checkpoint(tmp_path, "int4_g32", "vllm_dense", skip=("lm_head", "layers.0.self_attn"))
    outcome = engine.run(path, dtype="float32")
    assert distance(outcome, path) < TOLERANCE
    assert all(f"1 {name} on UnquantizedLinearMethod" in outcome.log for name in ("qkv_proj", "o_proj"))


def test_a_layer_that_we_do_not_support_gets_vllms_own_method(tmp_path):
    """test_gpu.py runs it."""
    log = engine.run(with_unsupported_layer(tmp_path), {STUB: "1"}).log
    assert re.search(r"runs 7 int8 linear layers\. vLLM runs .*1 o_proj on CompressedTensorsLinearMethod", log)


def test_experts_that_the_checkpoint_left_dense_run_on_vllms_method(tmp_path):
    path = checkpoint(tmp_path, "int4_g32", skip=("lm_head", "experts"))
    outcome = engine.run(path, dtype="float32")
    assert distance(outcome, path) < TOLERANCE
    assert "1 experts on UnquantizedFusedMoEMethod" in outcome.log


@pytest.mark.parametrize(("kind", "splits_experts"), [("awq", False), ("modelopt_nvfp4", False), ("fp8_b64", True)])
def test_two_ranks(tmp_path, kind, splits_experts):
    """The one head of keys is repeated, and down_proj's 192 columns are cut inside a block of 64."""
    path = checkpoint(tmp_path, kind)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    outcome = engine.run(path, dtype="float32", additional_config={"ck_bquant": {"a_quant": None}}, **options)
    assert distance(outcome, path, a_quant=None) < TOLERANCE


@pytest.mark.parametrize(("kind", "architecture", "ranks"), [("awq", "vllm_dense", 1), ("dense", "vllm_tied", 2)])
def test_the_head_is_quantized_on_request(tmp_path, kind, architecture, ranks):
    """The tied one has 100 rows, which vLLM pads. Its embeddings stay dense."""
    path, options = checkpoint(tmp_path, kind, architecture), {"scheme": "int8_row"} if kind == "dense" else {}
    config = {"ck_bquant": {**options, "head": "int4_g32"}}
    outcome = engine.run(path, dtype="float32", additional_config=config, tensor_parallel_size=ranks)
    model = ck.from_pretrained(path, dtype=torch.float32, **options)
    model.lm_head = ck.nn.QuantLinear.from_linear(model.lm_head, "int4_g32")
    assert distance_from(outcome, model) < TOLERANCE
    assert "1 int4 heads" in outcome.log


@pytest.mark.parametrize(
    ("architecture", "scheme", "a_quant"),
    [
        ("vllm_tied", {"embed_tokens": "int4_g32", "*": "int8_row"}, None),
        ("vllm_moe", {"embed_tokens": "mxfp4", "lm_head": "fp8_row", "*": "fp8_g128"}, None),
        ("vllm_moe", "fp8_tensor", None),
        ("vllm_moe", "nvfp4", None),
        ("vllm_moe", {"*.o_proj": "int6_g64", "*.q_proj": "int8_g32_zp", "*": "int3_g32_zp"}, None),
        ("vllm_moe", "mxfp8", "mxfp8"),
        ("vllm_wide_moe", "int4_g128", "fp8_g128"),
    ],
    ids=str,
)
def test_what_we_save(tmp_path, architecture, scheme, a_quant):
    """Most of these need the plugin."""
    path = checkpoint(tmp_path, scheme, architecture, a_quant=a_quant)
    assert distance(engine.run(path, dtype="float32"), path) < (FP8_TOLERANCE if a_quant else TOLERANCE)


@pytest.mark.parametrize("kind", ["int4_g128", "fp8_b128"])
def test_no_kernel_is_needed_that_the_warm_up_has_missed(tmp_path, kind):
    """A stand-in for an H100 lists the kernels, and runs none."""
    path, requests = checkpoint(tmp_path, kind, "vllm_wide_moe"), engine.mixed_requests([1, 2, 7])
    options = {"dtype": "bfloat16", "additional_config": {"ck_bquant": {"head": "int8_row"}}}
    outcome = engine.run(path, {LIST_KERNELS: "1"}, requests, **options)
    before, count, after = re.split(r"ck_bquant has (\d+) of \1 kernels", outcome.log)
    assert outcome.log_probabilities and before.count("new kernel") >= int(count) > 20
    assert "launches" in after and "new kernel" not in after


@pytest.mark.parametrize("kind", ["int4_g32_zp", "fp8_block", "dense"])
def test_dummy_weights_need_only_the_config(tmp_path, kind):
    path = checkpoint(tmp_path, kind)
    (path / "model.safetensors").unlink()
    options = {"additional_config": {"ck_bquant": {"scheme": "int4_g32"}}} if kind == "dense" else {}
    outcome = engine.run(path, load_format="dummy", dtype="bfloat16", **options)
    assert torch.tensor(outcome.log_probabilities).isfinite().all()
    assert re.search(r"ck_bquant runs 6 \w+ linear layers, 1 \w+ expert layers", outcome.log)


def test_compiled_graphs_match_and_share_a_key_only_for_the_same_layers(tmp_path):
    """The second checkpoint has the path and the config of the first, but no zero points."""
    keys = []
    for symmetric in (False, True, True):
        shutil.rmtree(tmp_path)
        path, _ = files.write(tmp_path, "vllm_moe", files.gptq(symmetric=symmetric), files.gptq_config())
        outcome = engine.run(path, dtype="float32", enforce_eager=False)
        assert distance(outcome, path) < TOLERANCE
        keys.append(re.search(r"torch_aot_compile/(\w+)", outcome.log)[1])
    assert keys[0] != keys[1] == keys[2]


@pytest.mark.parametrize("kernel", ["linear", "experts"])
def test_a_wrong_kernel_is_noticed(tmp_path, kernel):
    path = checkpoint(tmp_path, "gptq")
    assert distance(engine.run(path, {WRONG_KERNEL: kernel}, dtype="float32"), path) > BF16_TOLERANCE


def test_without_the_flag_nothing_of_ours_is_imported(tmp_path):
    outcome = engine.run(checkpoint(tmp_path, "dense", "vllm_dense"), quantization=None)
    assert outcome.log_probabilities and not outcome.has_imported_us
    assert not engine.run(checkpoint(tmp_path, "gptq", "vllm_dense"), quantization=None).has_imported_us


def test_a_format_that_we_do_not_read_is_left_to_vllm(tmp_path):
    path = checkpoint(tmp_path, "gptq", "vllm_dense")
    files.rewrite(path, quantization_config=files.gptq_config(bits=5))
    assert re.search("vLLM runs all on its own .*gptq method: .*bits is 5", engine.run(path).log)


def test_a_missing_piece_is_named(tmp_path):
    def drop_keys(tensors):
        for key in [key for key in tensors if "layers.1.self_attn.k_proj" in key]:
            del tensors[key]

    files.rewrite(path := checkpoint(tmp_path, "gptq", "vllm_dense"), drop_keys)
    assert_refused(engine.run(path), "lacks a part of model.layers.1.self_attn.qkv_proj")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": {"VLLM_BATCH_INVARIANT": "1"}}, "VLLM_BATCH_INVARIANT is not supported"),
        ({"enable_lora": True}, "--enable-lora is not supported"),
        ({"load_format": "sharded_state"}, "--load-format sharded_state is not supported"),
        ({"additional_config": {}}, "expected a scheme"),
        ({"additional_config": {"ck_bquant": {"schema": "mxfp4"}}}, "expected the keys"),
        ({"additional_config": {"ck_bquant": {"scheme": {"*.q_proj": "mxfp4"}}}}, "only a part of .*qkv_proj"),
        ({"additional_config": {"ck_bquant": {"scheme": {"typo": "mxfp4"}}}}, "patterns .'typo'."),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, options, message):
    options = {"additional_config": {"ck_bquant": {"scheme": "int4_g32"}}, **options}
    assert_refused(engine.run(checkpoint(tmp_path, "dense", "vllm_dense"), **options), message)


def test_experts_that_cannot_share_a_gemm_are_refused(tmp_path):
    assert_refused(engine.run(checkpoint(tmp_path, "act_order")), "experts has act-order")


def assert_refused(outcome, message):
    assert outcome.log_probabilities is None
    assert re.search(f"ValueError: .*{message}", outcome.log)
