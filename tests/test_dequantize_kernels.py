"""`dequantize` by the GPU's kernel, against the reference's values rounded once."""

import contextlib
import random

import numpy as np
import pytest
import reference
import torch
import wave_model
from cases import DENSE, TORCH_DTYPES, Case, build, to_float64
from compiling import assert_only_registers
from random_problems import random_format

import ck_bquant as ck
from ck_bquant.gpu.target import Target

CASES = [
    Case(layout="RSC", shape=(0, 70, 600)),
    Case(layout="RTR", block=(1, 32), zeros=True, out="fp16", shape=(0, 531, 75), groups=(0, 0, 0)),
    Case("e2m1", "RSR", (32, 1), "e8m0", out="fp32", shape=(0, 33, 257), values="special"),
    Case("int8", "RRR", (5, 3), "fp32", shape=(0, 300, 41), storage="spread", others="spread"),
    Case("e5m2", "RCC", (128, 128), "fp32", out="fp16", shape=(0, 130, 520), storage="odd", values="special"),
    Case("e2m1", "RSC", (16, 1), "e4m3", outer="n", shape=(0, 41, 300), groups=(0, 0)),
    Case("e2m1", "RRC", (16, 1), "e4m3", outer="n", shape=(0, 300, 41)),
]


def random_case(seed):
    rng = random.Random(seed)
    case = random_format(rng)
    layout = "R" + rng.choice("RCST") + case.layout[2]
    shape = 0, rng.choice((1, 64, rng.randrange(1, 700))), rng.choice((1, 512, rng.randrange(1, 700)))
    changes = {"a": "bf16", "a_quant": None, "activation": None, "groups": case.groups and (0, 0, 0)}
    return case.but(layout=layout, shape=shape, out=rng.choice(DENSE), values="special", **changes)


def rounded(values, case):
    with np.errstate(over="ignore", invalid="ignore"):
        return reference.widened(values.astype(np.float32).astype(reference.DTYPES[case.out or "bf16"]))


def check(case, device):
    with wave_model.launches() as names:
        operands = build(case, device)
        values = operands.b.dequantize(case.out_dtype)
    assert names, "torch ops did it"
    assert values.dtype == TORCH_DTYPES[case.out or "bf16"]
    np.testing.assert_array_equal(to_float64(values), rounded(operands.weights, case))


@pytest.mark.parametrize("case", [*CASES, *map(random_case, range(5))], ids=str)
def test_values_on_the_model(case):
    with wave_model.running_cpu_tensors(wave_model.model_of("sm_80")):
        check(case, torch.device("cpu"))


def test_values_on_the_model_of_amd():
    with wave_model.running_cpu_tensors(wave_model.model_of("gfx942")):
        check(CASES[1], torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, *map(random_case, range(40))], ids=str)
def test_values_on_the_gpu(case):
    check(case, torch.device("cuda"))


TABLES = [
    CASES[0].but(element="int5", shape=(0, 40, 208)),
    CASES[0].but(zeros=True, outer="n"),
    CASES[0].but(shape=(0, 33, 2064), out="fp32"),
    Case("int8", "RCR", (-1, 1), "fp32", shape=(0, 41, 2100), out="fp16", storage="odd"),
    Case("e4m3", "RCR", (128, 128), "fp32", shape=(0, 200, 256)),
]


@pytest.mark.parametrize("machine", ["sm_80", "gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", TABLES, ids=str)
def test_an_embedding_looks_up_its_rows_by_one_kernel(machine, case):
    device, rows = torch.device("cuda" if machine == "gpu" else "cpu"), case.shape[1]
    model = (
        contextlib.nullcontext() if machine == "gpu" else wave_model.running_cpu_tensors(wave_model.model_of(machine))
    )
    ids = torch.tensor([[0, rows - 1, 7], [16, 7, rows - 2]], dtype=torch.int32 if case.out else torch.int64).mT
    with model:
        operands = build(case, device)
        layer = ck.nn.QuantEmbedding(operands.b.mT, dtype=case.out_dtype)
        with wave_model.launches() as names:
            values = layer(ids.to(device))
        assert len(names) == 1
        np.testing.assert_array_equal(to_float64(values), rounded(operands.weights.T[ids.numpy()], case))
        for bad in (-1, rows) * (machine != "gpu"):
            with pytest.raises(wave_model.KernelError, match="index"):
                layer(ids.new_tensor([bad]))


def test_the_kernel_keeps_to_registers():
    recorder = wave_model.Recorder(Target.named("sm_90a"))
    with wave_model.running_cpu_tensors(recorder):
        build(CASES[0], torch.device("cpu")).b.dequantize(torch.bfloat16)
    (instance,) = recorder.instances
    assert_only_registers(instance, "sm_90a")
