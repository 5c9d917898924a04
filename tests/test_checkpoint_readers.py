"""Each reader on words whose meaning is known, and on configs that it must refuse."""

import numpy as np
import pytest
import torch
from checkpoint_files import compressed_config, gptq, gptq_config, quark_config
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import ck_bquant as ck
from ck_bquant.checkpoints import grids
from ck_bquant.checkpoints.files import Files, Stored
from ck_bquant.checkpoints.layers import Builder
from ck_bquant.checkpoints.readers import reader_for

RAMP = torch.arange(8.0)


def word(value, *shape):
    return torch.from_numpy(np.full(shape, value, np.uint32).view(np.int32))


def octets(*values):
    return torch.tensor(values, dtype=torch.uint8)


@pytest.fixture
def read(tmp_path):
    def layer(config, shape, **tensors):
        path = str(tmp_path / "layer.safetensors")
        save_file({f"layer.{part}": torch.as_tensor(tensor).contiguous() for part, tensor in tensors.items()}, path)
        stored = Stored(Files([path]), "layer", {part: f"layer.{part}" for part in tensors})
        return Builder(reader_for(config), "checkpoint").linear(stored, shape, None)

    return layer


def values(layer):
    """As the layer applies them, so in the order of its input."""
    return layer(torch.eye(layer.in_features)).T


def gptq_values(read, codes, zeros, **config):
    tensors = {"qweight": word(codes, 1, 8), "qzeros": word(zeros, 1, 1), "scales": torch.ones(1, 8)}
    return values(read(gptq_config(**config), (8, 8), **tensors))


def test_gptq_codes_run_along_k(read):
    assert gptq_values(read, 0x76543210, 0x77777777).equal((RAMP - 8).expand(8, 8))


@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize(
    ("zeros", "label"),
    [
        (0x77777777, {}),
        (0x77777777, {"checkpoint_format": "gptq"}),
        (0x88888888, {"checkpoint_format": "gptq_v2"}),
        (0x88888888, {"format": "gptq_v2", "checkpoint_format": "gptq"}),
    ],
)
def test_gptq_code_8_is_zero_in_both_versions(read, zeros, label, sym):
    assert not gptq_values(read, 0x88888888, zeros, sym=sym, **label).any()


def test_symmetric_gptq_with_the_other_versions_zeros_is_not_shifted(read):
    assert not gptq_values(read, 0x88888888, 0x88888888, sym=True).any()
    assert not gptq_values(read, 0x88888888, 0x77777777, sym=True, format="gptq_v2").any()
    assert (gptq_values(read, 0x88888888, 0x88888888, sym=False) == -1).all()


def test_gptq_v1_zero_of_0_borrows_from_its_neighbour(read):
    assert gptq_values(read, 0, 0x76543210 - 0x11111111)[:, 0].equal(-RAMP)


def test_gptq_act_order_scales_each_input_by_its_own_group(read):
    g_idx = torch.arange(256, dtype=torch.int32) % 4
    scales = torch.tensor([1.0, 2, 4, 8])[:, None].expand(4, 8)
    tensors = {"qweight": word(0x99999999, 32, 8), "qzeros": word(0x77777777, 4, 1), "scales": scales}
    config = gptq_config(group_size=64, desc_act=True)
    assert values(read(config, (8, 256), **tensors, g_idx=g_idx)).equal((2.0**g_idx).expand(8, 256))
    with pytest.raises(ValueError, match=r"lacks layer\.g_idx"):
        read(config, (8, 256), **tensors)
    with pytest.raises(ValueError, match=r"layer\.g_idx does not put"):
        read(config, (8, 256), **tensors, g_idx=g_idx % 3)


def test_gptq_overrides_by_name(read):
    tensors, expected = gptq(group=16)(np.random.default_rng(0), 8, 64)
    config = gptq_config(dynamic={"-:other": {}, "+:lay.*": {"group_size": 16}, "layer": {"bits": 3}})
    assert values(read(config, (8, 64), **tensors)).double().equal(torch.tensor(expected))


def test_awq_codes_and_zeros_are_interleaved_along_n(read):
    config, scales = {"quant_method": "awq", "version": "GEMM", "group_size": 8}, torch.ones(1, 8)
    layer = read(config, (8, 8), qweight=word(0x75316420, 8, 1), qzeros=word(0, 1, 1), scales=scales)
    assert values(layer)[:, 0].equal(RAMP)
    layer = read(config, (8, 8), qweight=word(0, 8, 1), qzeros=word(0x75316420, 1, 1), scales=scales)
    assert values(layer)[:, 0].equal(-RAMP)


def test_compressed_tensors_codes_run_along_k_and_zeros_along_n(read):
    tensors = {"weight_packed": word(0x76543210, 8, 1), "weight_scale": torch.ones(8, 1)}
    assert values(read(compressed_config(), (8, 8), **tensors)).equal((RAMP - 8).expand(8, 8))
    layer = read(compressed_config(symmetric=False), (8, 8), **tensors, weight_zero_point=word(0x76543210, 1, 1))
    assert values(layer).equal(RAMP - RAMP[:, None])


def test_compressed_tensors_act_order(read):
    g_idx = torch.arange(8, dtype=torch.int32) % 2
    tensors = {"weight_packed": word(0x99999999, 1, 1), "weight_scale": [[1.0, 2.0]], "weight_g_idx": g_idx}
    assert values(read(compressed_config(group_size=4, actorder="group"), (1, 8), **tensors))[0].equal(2.0**g_idx)


def test_compressed_tensors_names_beat_patterns_and_classes(read):
    config = compressed_config()
    for target, size in (("re:l.*r$", 4), ("layer", 2)):
        group = compressed_config(group_size=size)["config_groups"]["group_0"]
        config["config_groups"][target] = {**group, "targets": [target]}
        layer = read(config, (1, 8), weight_packed=word(0, 1, 1), weight_scale=torch.ones(1, 8 // size))
        assert layer.qweight.block == (1, size)
    with pytest.raises(ValueError, match="ignore names it"):
        read({**config, "ignore": ["re:.*yer"]}, (1, 8), weight_packed=word(0, 1, 1), weight_scale=torch.ones(1, 4))


@pytest.mark.parametrize(
    ("config", "codes", "scales", "shape"),
    [
        ({"quant_method": "mxfp4"}, "weight_blocks", "weight_scales", (1, 1, 16)),
        (compressed_config("mxfp4-pack-quantized", type="float"), "weight_packed", "weight_scale", (1, 16)),
        (quark_config(dtype="fp4", qscheme="per_group", group_size=32), "weight", "weight_scale", (1, 16)),
    ],
)
def test_mxfp4_has_the_low_nibble_first(read, config, codes, scales, shape):
    layer = read(config, (1, 32), **{codes: octets(0xF1).expand(shape), scales: octets(128)})
    assert values(layer)[0, :2].tolist() == [1, -12]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu, torch.uint8])
def test_block_fp8_takes_its_block_from_the_config(read, dtype):
    scales = octets(127, 128) if dtype == torch.uint8 else torch.tensor([1.0, 2.0]).to(dtype)
    ones = octets(0x38).view(torch.float8_e4m3fn).expand(192, 128)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    layer = read(config, (192, 128), weight=ones, weight_scale_inv=scales[:, None])
    assert layer.qweight.dequantize()[:, 0].tolist() == [1] * 128 + [2] * 64
    assert layer.a_quant == ck.SCHEMES["fp8_g128"]


@pytest.mark.parametrize(("dtype", "expected"), [("uint4", RAMP + 8), ("int4", RAMP - 8)])
@pytest.mark.parametrize(("pack_method", "codes"), [("reorder", 0xFDB9ECA8), ("order", 0xFEDCBA98)])
def test_quark_int4_is_twos_complement_and_uint4_is_not(read, dtype, expected, pack_method, codes):
    tensors = {"weight": word(codes, 8, 1), "weight_scale": torch.ones(1, 8), "weight_zero_point": word(0, 1, 1)}
    grouped = quark_config(pack_method=pack_method, dtype=dtype, qscheme="per_group", group_size=8)
    assert values(read(grouped, (8, 8), **tensors))[:, 0].equal(expected)
    by_row = quark_config(pack_method=pack_method, dtype=dtype, qscheme="per_channel", ch_axis=0)
    assert values(read(by_row, (8, 8), **tensors))[0].equal(expected)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "fp4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"q": {"bits": 7}}}, "bits is 7.*extra_config.q"),
        ({"quant_method": "auto-round", "bits": 4, "rotation_config": {"type": "hadamard"}}, "rotation_config"),
        (gptq_config(bits=5), "bits is 5"),
        (gptq_config(checkpoint_format="marlin"), "marlin"),
        (gptq_config(rotation="hadamard"), "rotation"),
        (gptq_config(group_size=0), "group_size is 0"),
        (gptq_config(dynamic={"+:(": {}}), "regular expression"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed_config("nvfp4-pack-quantized", type="float", strategy="tensor_group"), "group_size.*16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "nvfp4_svd"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ", "has_zero_point": True}, "has_zero_point"),
        (compressed_config(num_bits=7), r"\('int', 7\)"),
        (compressed_config(type="float", num_bits=8, symmetric=False), "asymmetric e4m3"),
        ({**compressed_config(), "transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform"),
        ({**compressed_config(), "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (quark_config(dtype="fp6_e3m2"), "fp6_e3m2"),
        ({**quark_config(), "algo_config": [{"name": "rotation"}]}, "rotation"),
        ({**quark_config(), "export": {"weight_format": "fake_quantized"}}, "fake_quantized"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(read, config, named):
    with pytest.raises(ValueError, match=named):
        read(config, (8, 8), weight=torch.ones(8, 8))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 20),
    st.integers(1, 20),
    st.tuples(st.sampled_from([-1, 1, 4, 6]), st.sampled_from([-1, 3, 8])),
    st.sampled_from([("int4", True, None), ("pk_int4", False, None), ("e4m3", False, torch.float8_e8m0fnu)]),
    st.booleans(),
)
def test_cutting_and_joining_gate_and_up_changes_no_value(rows, columns, block, kind, interleaved):
    dense = torch.randn(2 * rows, columns, generator=torch.Generator().manual_seed(rows))
    weight = ck.quantize(dense, ck.Scheme(kind[0], block, kind[2], zero_point=kind[1]))
    expected, (gate, up) = weight.dequantize(), grids.halves(weight, interleaved)
    assert gate.dequantize().equal(expected[0::2] if interleaved else expected[:rows])
    assert grids.joined(gate, up, interleaved).dequantize().equal(expected)
