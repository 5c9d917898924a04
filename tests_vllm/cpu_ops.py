"""A vLLM plugin for these tests: torch versions of the compiled CPU ops, which the wheel on PyPI lacks."""

import os
from importlib.metadata import version

import stubbed_kernels
import torch

WRONG_KERNEL = "CK_BQUANT_TEST_WRONG_KERNEL"
LIST_KERNELS = "CK_BQUANT_TEST_LIST_KERNELS"
IS_OLD = version("vllm").startswith("0.26.")


def find_slots(starts, positions, block_table, slots, block_size):
    for pages, start, stop in zip(block_table, starts, starts[1:], strict=False):
        slots[start:stop] = pages[positions[start:stop] // block_size] * block_size + positions[start:stop] % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    tokens = (slots >= 0).nonzero().flatten()
    pages, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[pages, :, places], value_cache[pages, :, places] = key[tokens], value[tokens]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["causal"] and not options["softcap"]
    window, sinks = options["sliding_window"], options["s_aux"]
    for pages, length, start, stop in zip(block_table, seq_lens, query_start_loc, query_start_loc[1:], strict=False):
        assert window in (-1, (-1, -1)) or length <= (window if isinstance(window, int) else window[0])
        positions = torch.arange(length)
        where = pages[positions // key_cache.shape[2]].long(), slice(None), positions % key_cache.shape[2]
        repeats = query.shape[1] // key_cache.shape[1]
        keys, values = (cache[where].float().repeat_interleave(repeats, 1) for cache in (key_cache, value_cache))
        scores = torch.einsum("qhd,khd->hqk", query[start:stop].float(), keys) * scale
        scores.masked_fill_(positions > positions[length - (stop - start) :, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, stop - start, 1)], -1)
        output[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


def route(weights, ids, _, logits, renormalize=False, *__, **___):
    weights[:], ids[:] = logits.float().softmax(-1).topk(ids.shape[-1])
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


def dense_experts(output, x, gate_up, down, gate_up_bias, down_bias, weights, ids, activation, isa, weighs_input):
    assert activation == "silu" and gate_up_bias is None and down_bias is None and not weighs_input
    gate, up = torch.einsum("th,tknh->tkn", x, gate_up[ids]).chunk(2, -1)
    output[:] = torch.einsum("tki,tkhi,tk->th", gate * gate.sigmoid() * up, down[ids], weights.to(x.dtype))


def plant_wrong_kernel(kind):
    """One output in eight comes out negated."""
    from ck_bquant.nn import QuantExperts, QuantLinear

    layer = {"linear": QuantLinear, "experts": QuantExperts}[kind]
    right = layer.forward

    def wrong(*arguments):
        out = right(*arguments)
        out[..., ::8] *= -1
        return out

    layer.forward = wrong


def list_kernels():
    """Plans as for an H100, and prints each kernel when it is first needed. Results are whatever memory holds."""
    import wave_model
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    from ck_bquant.gpu.backend import GpuBackend
    from ck_bquant.gpu.target import Target
    from ck_bquant.ops.backends import BACKENDS

    class Listing(wave_model.Recorder):
        def load(self, instance):
            if instance not in self.instances:
                print("new kernel", instance.name, flush=True)
            super().load(instance)

        def bind(self, launches, places):
            print(len(launches), "launches")
            for launch in launches:
                self.load(launch.instance)
            return super().bind(launches, places)

    machine, logits = Listing(Target.named("sm_90a")), LogitsProcessor.forward
    BACKENDS["cpu"] = lambda device: GpuBackend(device, machine)
    LogitsProcessor.forward = lambda *arguments, **options: logits(*arguments, **options).zero_()


def platform():
    """vLLM 0.26 does not go by VLLM_TARGET_DEVICE."""
    return "vllm.platforms.cpu.CpuPlatform" if IS_OLD else None


def register():
    from vllm import _custom_ops
    from vllm.v1.attention.backends.cpu_attn import ops
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_cache, attention
    _custom_ops.topk_softmax = route
    if IS_OLD:
        torch.ops._C.compute_slot_mapping_kernel_impl = find_slots
        torch.ops._C.silu_and_mul = None  # a constructor looks it up
        sampler.apply_top_k_top_p = sampler.apply_top_k_top_p_pytorch
    else:
        from vllm.model_executor.layers.fused_moe.experts import cpu_moe

        cpu_moe.cpu_prepack_moe_weight, cpu_moe.cpu_fused_moe = lambda weight, isa: weight, dense_experts
        sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch
    if os.environ.get(stubbed_kernels.STUB):
        stubbed_kernels.install()
    if path := os.environ.get(stubbed_kernels.SAVE_TO):
        stubbed_kernels.stop_after_loading(path)
    if os.environ.get(LIST_KERNELS):
        list_kernels()
    if kind := os.environ.get(WRONG_KERNEL):
        plant_wrong_kernel(kind)
