"""Where a sweep's shapes come from: files, DataFrames and models' configs."""

from pathlib import Path

import pandas as pd
import pytest
import transformers
from typer.testing import CliRunner

import ck_bquant as ck
from ck_bquant.cli import app
from ck_bquant.tuning.frames import shapes_of
from ck_bquant.tuning.shapes import Shape, read_shapes

ROOT = Path(__file__).resolve().parent.parent
EXPECTED = [Shape(1, 4096, 512, "mxfp4", layout="RCC"), Shape(16, 64, 128)]


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "shapes.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,scheme,layout\n1,4096,512,mxfp4,RCC\n16,64,128,,\n",
        "\ufeffM;N;K;Scheme;LAYOUT\r\n1;4096,00;512;MXFP4;rcc\r\n16;64;128;;\r\n",
        "m,n,k,scheme,layout\n1E+00,4.096E+03,5.12e2,mxfp4,RCC\n16.0000,6.40E+01,128,,\n",
        "m\tn\tk\tscheme\tlayout\r1\t4096\t512\tmxfp4\tRCC\r16\t64\t128",
        ' layout , "K" ,note, N ,m, scheme,A Quant\n RCC , 512 ,"a;b,\nc",4096.0, 1 ,mxfp4,None\n,128,,64,16\n',
        "\n,,,,\nm,n,k,scheme,layout,\n\n1,4096,512,mxfp4,RCC,\n,,,,\n  \n16,64,128,,,\n16,64,128,,,\n\n",
    ],
)
def test_untidy_files_read_as_a_clean_one(saved, text):
    assert read_shapes(saved(text)) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My shapes\nm,n,k\n1,2,3\n", "line 1 is 'My shapes'"),
        ("m,n,k\n1,2,3\n\n1,big,3\n", "line 4: n is 'big'"),
        ("m;n;k\n1;4.096;3\n", "line 2: n is '4.096'"),
        ("m;n;k\n1;4.000;3\n", "line 2: n is '4.000'"),
        ("m,n,k\n1,4,096,3\n", "line 2 has '3' beyond"),
        ("m,n,k\n1,1.5E+00,3\n", "line 2: n is '1.5E+00'"),
        ("m,n,k\n0,2,3\n", "line 2: m is '0'"),
        ("m,n,k\n1,2\n", "line 2: k is ''"),
        ("m,n,k,scheme\n1,2,3,int3\n", "line 2: scheme is 'int3'"),
        ("m,n,k,activation\n1,3,3,swiglu\n", "line 2: n is 3"),
        ("m,n,k,dtype,a_quant\n1,2,3,mxfp8,mxfp8\n", "line 2: a_quant is 'mxfp8'"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6,\n', "never closed"),
        ("m,n,k,M\n1,2,3,4\n", "column m twice"),
        (b"m,n,k,note\n1,2,3,caf\xe9\n", "line 2 is not UTF-8"),
        ("m,n,k\n", "no shapes"),
        ("", "is empty"),
    ],
)
def test_a_bad_file_is_named_before_any_work(saved, tmp_path, text, message):
    result = CliRunner().invoke(app, ["tune", str(saved(text)), "--out", str(tmp_path / "sweep.csv")])
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit) and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["shapes.csv"]


def test_options_fill_empty_cells_only(saved):
    path = saved("m,n,k,scheme,layout\n1,2,3,,\n4,5,6,mxfp4,all\n")
    shapes = read_shapes(path, {"scheme": ["int4_g32", "fp8_row"]})
    assert shapes[:2] == [Shape(1, 2, 3, "int4_g32"), Shape(1, 2, 3, "fp8_row")]
    assert {shape.scheme for shape in shapes[2:]} == {"mxfp4"} and len({shape.layout for shape in shapes[2:]}) == 9


def test_data_frames():
    columns = {"M": [1, None, 16], "n": [4096, None, 64], "k": [512, None, 128], "scheme": ["mxfp4", None, None]}
    assert shapes_of(pd.DataFrame({**columns, "layout": ["RCC", None, None]})) == EXPECTED
    with pytest.raises(ValueError, match=r"row 'up' of shapes: m is '1\.5'"):
        ck.tuning.sweep(pd.DataFrame({"m": [1.5], "n": [2], "k": [3]}, index=["up"]))
    with pytest.raises(TypeError, match="shapes is a list"):
        ck.tuning.sweep([(1, 2, 3)])


@pytest.mark.parametrize("path", sorted((ROOT / "tuning").glob("*.csv")), ids=lambda path: path.stem)
def test_the_workloads_read(path):
    assert len(read_shapes(path)) == len(path.read_text().splitlines()) - 1


def sizes_of(config, folder, **options):
    config.save_pretrained(folder)
    frame = ck.tuning.model_shapes(str(folder), tokens=[2], **options)
    return {(shape.m, shape.n, shape.k, shape.groups, shape.activation) for shape in shapes_of(frame)}


@pytest.mark.parametrize(
    ("family", "sizes", "activation"),
    [
        ("Lfm2Moe", {"num_experts_per_tok": 3, "layer_types": ["conv"] * 2, "num_dense_layers": 0}, "swiglu"),
        ("Gemma4Text", {"top_k_experts": 3, "enable_moe_block": True}, "geglu_tanh"),
    ],
)
def test_experts_whose_config_has_other_names(tmp_path, family, sizes, activation):
    config = getattr(transformers, f"{family}Config")(
        hidden_size=256, num_hidden_layers=2, num_experts=6, moe_intermediate_size=96, **sizes
    )
    grouped = {each for each in sizes_of(config, tmp_path) if each[3]}
    assert grouped == {(6, 192, 256, 6, activation), (6, 256, 96, 6, "none")}


def test_a_dense_models_shapes(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 640, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2)
    for options, expected in (
        ({}, [(256, 256), (64, 256), (640, 256), (256, 640)]),
        ({"fused": True}, [(384, 256), (256, 256), (1280, 256), (256, 640)]),
        ({"tp": 4}, [(64, 256), (32, 256), (256, 64), (160, 256), (256, 160)]),
    ):
        assert sizes_of(config, tmp_path, **options) == {(2, n, k, 0, "none") for n, k in expected}
    assert sizes_of(config, tmp_path, fused=True) ^ sizes_of(config, tmp_path, vllm=True) == {
        (2, 1280, 256, 0, activation) for activation in ("none", "swiglu")
    }
    with pytest.raises(ValueError, match="expected a tp that divides"):
        sizes_of(config, tmp_path, tp=3)


@pytest.mark.parametrize(
    ("family", "sizes", "activation"),
    [
        ("Qwen3Moe", {"num_experts": 6, "moe_intermediate_size": 96}, "swiglu"),
        ("Mixtral", {"num_local_experts": 6, "intermediate_size": 96}, "swiglu"),
        ("GraniteMoe", {"num_local_experts": 6, "intermediate_size": 96}, "swiglu"),
        ("GptOss", {"num_local_experts": 6, "intermediate_size": 96}, "clamped_swiglu"),
    ],
)
def test_an_expert_models_shapes(tmp_path, family, sizes, activation):
    config = getattr(transformers, f"{family}Config")(
        hidden_size=256, num_hidden_layers=2, num_experts_per_tok=3, **sizes
    )
    grouped = {each for each in sizes_of(config, tmp_path, tp=2) if each[3]}
    assert grouped == {(6, 96, 256, 6, activation), (6, 256, 48, 6, "none")}

    listed = CliRunner().invoke(app, ["tune", "--model", str(tmp_path), "--a-quant", "mxfp8", "--dry-run"])
    assert f"3 x 192 x 256 int4_g128 dtype=mxfp8 groups=6 activation={activation} out_quant=mxfp8" in listed.stdout
