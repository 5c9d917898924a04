"""Tiny models in vLLM's engine, against `from_pretrained`."""

import re
import shutil

import checkpoint_files as files
import engine
import pytest
import torch
import transformers
from cpu_ops import WRONG_KERNEL

import ck_bquant as ck

pytestmark = pytest.mark.timeout(600)

TOLERANCE = 1e-4
FP8_TOLERANCE = 0.02  # the last bit of an activation may decide its code
BF16_TOLERANCE = 0.1
_SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 32}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 256}
# Its first layer is dense.
files.CONFIGS["vllm_moe"] = lambda: transformers.Qwen3MoeConfig(
    **_SIZES, num_key_value_heads=1, num_experts=4, num_experts_per_tok=3, moe_intermediate_size=64, mlp_only_layers=[0]
)
files.CONFIGS["vllm_dense"] = lambda: transformers.LlamaConfig(**_SIZES, num_key_value_heads=2, attention_bias=True)
files.CONFIGS["vllm_fused"] = lambda: transformers.Phi3Config(**_SIZES, pad_token_id=0, eos_token_id=1)
files.CONFIGS["vllm_oss"] = lambda: transformers.GptOssConfig(**_SIZES, num_key_value_heads=2, num_local_experts=4)

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def static_fp8(rng, n, k):
    """Projections of other shapes get other input scales, so q cannot share a GEMM with k and v."""
    return files.fp8((n, k), "weight_scale", squeeze=True, input_scale=0.03 + n / 8192)(rng, n, k)


PACKED = {
    "gptq": (files.gptq(), files.gptq_config()),
    "act_order": (files.gptq(act_order=True), files.gptq_config(desc_act=True)),
    "awq": (files.awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}),
    "fp8_block": (files.fp8((64, 64)), {**FP8, "weight_block_size": [64, 64]}),
    "fp8_static": (static_fp8, {**FP8, "activation_scheme": "static"}),
}


def checkpoint(folder, kind, architecture="vllm_moe", **options):
    """`kind` is another tool's format, or the scheme of a compressed-tensors checkpoint that we write."""
    if kind in PACKED:
        return files.write(folder, architecture, *PACKED[kind], **options)[0]
    model = files.tiny(architecture).bfloat16()
    if kind != "dense":
        ck.quantize_model(model, kind, **options)
    model.save_pretrained(folder)
    return folder


def distance(outcome, path, **options):
    """The relative error of the worst position."""
    assert outcome.log_probabilities, "the engine failed"
    with torch.no_grad():
        model = ck.from_pretrained(path, dtype=torch.float32, **options)
        expected = model(torch.tensor([engine.PROMPT])).logits[0, :-1].log_softmax(-1)
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    errors = (torch.tensor(outcome.log_probabilities) - expected).norm(dim=-1) / spread
    print("errors:", errors.max())
    return errors.max()


@pytest.mark.parametrize("kind", ["gptq", "awq", "fp8_block", "fp8_static", "int4_g32_zp", "int8_row", "mxfp4"])
def test_each_format_matches_from_pretrained(tmp_path, kind):
    path = checkpoint(tmp_path, kind)
    outcome = engine.run(path, dtype="float32")
    assert distance(outcome, path) < (FP8_TOLERANCE if kind.startswith("fp8") else TOLERANCE)
    assert re.search(r"ck_bquant runs 6 \w+ linear layers, 1 \w+ expert layers\. vLLM runs .*lm_head", outcome.log)
    assert "Attempted to load" not in outcome.log


def test_a_dense_model_with_biases_and_act_order(tmp_path):
    path = checkpoint(tmp_path, "act_order", "vllm_dense")
    assert distance(engine.run(path, dtype="float32"), path) < TOLERANCE


def test_a_checkpoint_whose_layers_are_fused_already(tmp_path):
    path = checkpoint(tmp_path, "awq", "vllm_fused")
    assert distance(engine.run(path, dtype="float32"), path) < TOLERANCE


def test_bf16_with_quantized_activations(tmp_path):
    path = checkpoint(tmp_path, "int8_row", "vllm_dense", a_quant="int8_row")
    assert distance(engine.run(path, dtype="bfloat16"), path) < BF16_TOLERANCE


def test_a_dense_checkpoint_is_quantized_as_it_loads(tmp_path):
    options = {"scheme": {"*.down_proj": "mxfp4", "*": "int4_g32"}, "skip": ["lm_head", "layers.1.self_attn.o_proj"]}
    path = checkpoint(tmp_path, "dense")
    outcome = engine.run(path, dtype="float32", additional_config={"ck_bquant": options})
    assert distance(outcome, path, **options) < TOLERANCE
    assert "1 o_proj on UnquantizedLinearMethod" in outcome.log


def test_layers_that_the_checkpoint_left_dense_run_on_vllms_method(tmp_path):
    path = checkpoint(tmp_path, "int4_g32", "vllm_dense", skip=("lm_head", "layers.0.self_attn"))
    outcome = engine.run(path, dtype="float32")
    assert distance(outcome, path) < TOLERANCE
    assert all(f"1 {name} on UnquantizedLinearMethod" in outcome.log for name in ("qkv_proj", "o_proj"))


def test_experts_that_the_checkpoint_left_dense_run_on_vllms_method(tmp_path):
    path = checkpoint(tmp_path, "int4_g32", skip=("lm_head", "experts"))
    outcome = engine.run(path, dtype="float32")
    assert distance(outcome, path) < TOLERANCE
    assert "1 experts on UnquantizedFusedMoEMethod" in outcome.log


@pytest.mark.parametrize(("kind", "splits_experts"), [("awq", False), ("fp8_block", True)])
def test_two_ranks(tmp_path, kind, splits_experts):
    """The one head of keys is repeated, and down_proj's 192 columns are cut inside a block of 64."""
    path = checkpoint(tmp_path, kind)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": splits_experts}
    outcome = engine.run(path, dtype="float32", additional_config={"ck_bquant": {"a_quant": None}}, **options)
    assert distance(outcome, path, a_quant=None) < TOLERANCE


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
    files.rewrite(path, quantization_config=files.gptq_config(bits=3))
    assert re.search("vLLM runs all on its own .*gptq method: .*bits is 3", engine.run(path).log)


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


def test_an_option_of_experts_is_refused_by_name(tmp_path):
    path = checkpoint(tmp_path, "dense", "vllm_oss")
    outcome = engine.run(path, additional_config={"ck_bquant": {"scheme": "mxfp4"}})
    assert_refused(outcome, "the activation swigluoai, for model.layers.0.mlp.experts, is not supported")


def assert_refused(outcome, message):
    assert outcome.log_probabilities is None
    assert re.search(f"ValueError: .*{message}", outcome.log)
