"""Tiny checkpoints, and what `from_pretrained` makes of them."""

import checkpoint_files as files
import numpy as np
import torch
import transformers

import ck_bquant as ck

_SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 32}
_SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 256}
# Marlin, Machete and CUTLASS take these.
_WIDE = {**_SIZES, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_key_value_heads": 2}
_TIED = {**_SIZES, "vocab_size": 100, "num_key_value_heads": 2, "tie_word_embeddings": True}


def _moe(sizes, experts, top_k, width):
    """Its first layer is dense. A token gets most experts, so that a close call between two hardly shows."""
    return lambda: transformers.Qwen3MoeConfig(
        **sizes, num_experts=experts, num_experts_per_tok=top_k, moe_intermediate_size=width, mlp_only_layers=[0]
    )


files.CONFIGS |= {
    "vllm_moe": _moe({**_SIZES, "num_key_value_heads": 1}, 4, 3, 64),
    "vllm_wide_moe": _moe(_WIDE, 8, 6, 256),
    "vllm_mixtral": lambda: transformers.MixtralConfig(**_WIDE, num_local_experts=4),
    "vllm_wide": lambda: transformers.Qwen3Config(**_WIDE),
    "vllm_dense": lambda: transformers.LlamaConfig(**_SIZES, num_key_value_heads=2, attention_bias=True),
    "vllm_tied": lambda: transformers.Qwen3Config(**_TIED),
    "vllm_fused": lambda: transformers.Phi3Config(**_SIZES, pad_token_id=0, eos_token_id=1),
    "vllm_oss": lambda: transformers.GptOssConfig(
        **_SIZES, num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=3
    ),
    "vllm_llama4": lambda: transformers.Llama4TextConfig(
        **_SIZES, num_key_value_heads=2, num_local_experts=4, intermediate_size_mlp=192, attn_temperature_tuning=False
    ),
}

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
_GROUPS = {"qscheme": "per_group", "group_size": 32, "ch_axis": -1}
_QUARK = {
    "export": {"kv_cache_group": []},
    "exclude": ["lm_head"],
    "layer_quant_config": {},
    "layer_type_quant_config": {},
}
# vLLM goes by the config alone, where we go by the tensors.
_EVERY_PROJECTION = {"desc_act": False, "modules_in_block_to_quantize": ["_proj"]}
_ROUTER = {"ignored_layers": ["model.layers.1.mlp.gate"]}


def static_fp8(rng, n, k):
    """Projections of other shapes get other input scales, so q cannot share a GEMM with k and v."""
    return files.fp8((n, k), "weight_scale", squeeze=True, input_scale=0.03 + n / 8192)(rng, n, k)


def modelopt_nvfp4(rng, n, k):
    """Each projection has a second scale of its own. Those that share an input share its scale."""
    codes, outer = rng.integers(16, size=(n, k)), np.float32(rng.uniform(0.01, 0.02))
    scales = torch.tensor(rng.uniform(1, 3, (n, k // 16))).to(torch.float8_e4m3fn)
    data = (codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8)
    tensors = {"weight": data, "weight_scale": scales, "weight_scale_2": outer, "input_scale": np.float32(k / 8192)}
    return tensors, files.E2M1[codes] * files.spread(scales.double().numpy(), n, k, (1, 16)) * outer


def tensor_fp8(rng, n, k):
    return files.fp8((n, k), "weight_scale", squeeze=True)(rng, n, k)


PACKED = {
    "gptq": (files.gptq(), files.gptq_config()),
    "gptq_g128": (
        files.gptq(group=128, symmetric=True),
        files.gptq_config(group_size=128, sym=True, **_EVERY_PROJECTION),
    ),
    "act_order": (files.gptq(act_order=True), files.gptq_config(desc_act=True)),
    "awq": (files.awq, {**AWQ, "modules_to_not_convert": _ROUTER["ignored_layers"]}),
    "fp8_b64": (files.fp8((64, 64)), {**FP8, "weight_block_size": [64, 64]}),
    "fp8_b128": (files.fp8((128, 128)), {**FP8, **_ROUTER, "weight_block_size": [128, 128]}),
    "fp8_whole": (tensor_fp8, {**FP8, **_ROUTER}),
    "quark_mxfp4": (files.mxfp4, {**files.quark_config(dtype="fp4", scale_format="e8m0", **_GROUPS), **_QUARK}),
    "modelopt_nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    "fp8_static": (static_fp8, {**FP8, "activation_scheme": "static"}),
}


def checkpoint(folder, kind, architecture="vllm_moe", **options):
    """`kind` is another tool's format, or the scheme of a compressed-tensors checkpoint that we write."""
    if str(kind) in PACKED:
        return files.write(folder, architecture, *PACKED[kind], **options)[0]
    model = files.tiny(architecture).bfloat16()
    if kind != "dense":
        ck.quantize_model(model, kind, **options)
    model.save_pretrained(folder)
    return folder


def gpt_oss(folder):
    """As it was published: the experts in MXFP4, and all else dense."""
    rng = np.random.default_rng(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, k, n = tensors.pop(name).shape
            parts, _ = files.mxfp4(rng, experts * n, k)
            tensors[f"{name}_blocks"] = torch.tensor(parts["weight"]).view(experts, n, -1, 16)
            tensors[f"{name}_scales"] = torch.tensor(parts["weight_scale"]).view(experts, n, -1)

    files.rewrite(checkpoint(folder, "dense", "vllm_oss"), pack, quantization_config={"quant_method": "mxfp4"})
    return folder


def with_unsupported_layer(folder):
    """In int8 throughout. One layer's inputs have a static zero point, which only vLLM has a kernel for."""
    path, name = checkpoint(folder, "int8_row", "vllm_wide", a_quant="int8_row"), "model.layers.0.self_attn.o_proj"
    config = transformers.AutoConfig.from_pretrained(path).quantization_config
    group = config["config_groups"]["group_0"]
    inputs = {"type": "int", "num_bits": 8, "strategy": "tensor", "symmetric": False, "dynamic": False}
    config["config_groups"] = {"odd": {**group, "targets": [name], "input_activations": inputs}, "group_0": group}
    added = {"input_scale": torch.tensor([0.06]), "input_zero_point": torch.tensor([-9], dtype=torch.int8)}
    parts = {f"{name}.{part}": tensor for part, tensor in added.items()}
    files.rewrite(path, lambda tensors: tensors.update(parts), quantization_config=config)
    return path


@torch.no_grad()
def expected_of(model, requests):
    """In the order of `Outcome.log_probabilities`."""
    rows = [model(torch.tensor([request.tokens])).logits[0] for batch in requests for request in batch]
    return torch.cat(rows).log_softmax(-1)


def errors(outcome, expected):
    """For each position, relative to the spread of its log-probabilities."""
    assert outcome.log_probabilities, "the engine failed"
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    return (torch.tensor(outcome.log_probabilities) - expected).norm(dim=-1) / spread
