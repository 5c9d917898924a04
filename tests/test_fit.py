"""ck-bquant fit, on sweeps from an imaginary GPU whose rates are known."""

import json
import math
import random
import re
import shutil
import statistics
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from ck_bquant.cli import app
from ck_bquant.gpu.backend import GpuBackend
from ck_bquant.gpu.gemm import planner, rates
from ck_bquant.gpu.gemm.pipelines.decode_costs import DecodeRates
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.target import Target
from ck_bquant.tuning.journal import Journal, Result
from ck_bquant.tuning.operands import problem_of
from ck_bquant.tuning.shapes import Shape

SHIPPED = (rates.FOLDER / "sm_90a.json").read_text()
SHAPES = [Shape(m, n, k) for m in (1, 16, 128, 1024) for n, k in ((1024, 8192), (12288, 2048))]
UNSEEN = [Shape(m, 5120, 3584) for m in (4, 24, 300)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The planner reads its rates from here."""
    (folder := tmp_path / "rates").mkdir()
    shutil.copy(rates.FOLDER / "sm_90a.json", folder)
    monkeypatch.setattr(rates, "FOLDER", folder)
    rates.forget()
    yield folder
    rates.forget()


def estimates(shapes, device):
    """Of some configs of each shape, under the rates in the folder."""
    rates.forget()
    target, found = Target.of_name(device), {}
    for shape in shapes:
        problem = problem_of(shape, GpuBackend(torch.device("cpu"), Machine(target)))
        choices = [
            each for each in planner.all_choices(problem, target) if each.pipeline.name not in ("portable", "vendor")
        ]
        for choice in random.Random(0).sample(choices, min(len(choices), 60)):
            found[shape, str(choice.pipeline.config)] = choice.estimate_us
    return found


def on_another_card(folder, shapes, device):
    """The times on a card whose rates are each up to twice, or half, the shipped ones."""
    generator, sections = random.Random(1), json.loads(SHIPPED)
    for section in sections.values():
        section |= {name: rate * 2 ** generator.uniform(-1, 1) for name, rate in section.items() if name != "sharpness"}
    (folder / "sm_90a.json").write_text(json.dumps(sections))
    times = estimates(shapes, device)
    (folder / "sm_90a.json").write_text(SHIPPED)
    rates.forget()
    return times


def sweep_of(path, times, device, status="ok"):
    noise, now = random.Random(2), datetime.now(UTC)
    Journal(path).add(
        *(
            Result(*key, us * noise.uniform(0.99, 1.01), 1, 1, 1, 0, status, False, False, "", device, 1, 1, now)
            for key, us in times.items()
        )
    )
    return path


def fit(*arguments, status=0):
    result = CliRunner().invoke(app, ["fit", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result


def error_of(estimated, times):
    return statistics.mean(abs(math.log(estimated[key] / us)) for key, us in times.items())


@pytest.mark.parametrize("device", ["sm_90a_114sm", "sm_80_108sm"])
def test_the_planner_then_predicts_shapes_that_were_not_timed(tmp_path, folder, device):
    sweep = sweep_of(tmp_path / "sweep.csv", on_another_card(folder, SHAPES, device), device)
    unseen = on_another_card(folder, UNSEEN, device)
    before = error_of(estimates(UNSEEN, device), unseen)
    lags = re.findall(r"(?:before|after): (\S+)", fit(sweep).stdout)
    assert error_of(estimates(UNSEEN, device), unseen) < min(0.05, before / 2)
    assert 1 <= float(lags[1]) <= min(1.02, float(lags[0]))

    written, shipped = json.loads((folder / f"{device.rpartition('_')[0]}.json").read_text()), json.loads(SHIPPED)
    assert all(list(section) == list(shipped[name]) for name, section in written.items())
    if "sm_80" in device:
        assert written.keys() == {"decode", "multistage"} and (folder / "sm_90a.json").read_text() == SHIPPED


def test_out_keeps_what_was_not_fitted_and_bad_rows_are_named(tmp_path, folder):
    times = estimates(SHAPES[:1], "sm_80_108sm") | {(SHAPES[0], "hopper_m64_n64_k128_w4_s3"): 1.0}
    sweep = sweep_of(tmp_path / "sweep.csv", times, "sm_80_108sm")
    (out := tmp_path / "mine.json").write_text('{"hopper": {"launch": 7}, "note": "mine"}')
    assert "Passed over 1 x 1024 x 8192 int4_g128: config is 'hopper_m64" in fit(sweep, "--out", out).stderr
    written = json.loads(out.read_text())
    assert written["hopper"] == {"launch": 7} and written["note"] == "mine"
    assert written["decode"] == pytest.approx(
        vars(rates.rates_of(DecodeRates, "decode", Target.named("sm_80"))), rel=0.5
    )

    before = sweep.read_bytes()
    assert "holds something else" in fit(sweep, "--out", sweep, status=1).stderr and sweep.read_bytes() == before
    assert [path.name for path in folder.iterdir()] == ["sm_90a.json"]


def test_sweeps_that_cannot_be_fitted_are_refused(tmp_path, folder, monkeypatch):
    def sweep(device, config="decode_m1_n16_k128_w4_s2", status="ok"):
        return sweep_of(tmp_path / f"{device}{config}{status}.csv", {(SHAPES[0], config): 5.0}, device, status)

    for sweeps, message in (
        ([sweep("sm_80_108sm"), sweep("sm_90a_132sm")], "from sm_80 and sm_90a; expected one architecture"),
        ([sweep("sm_80_108sm", status="wrong")], "from no GPU"),
        ([sweep("sm_80_108sm", "vendor_n2048")], "no pipeline that has rates"),
        ([Path(__file__).parent / "released" / "sweep.csv"], "expected a GPU"),
    ):
        assert message in fit(*sweeps, status=1).stderr
    assert [path.read_text() for path in folder.iterdir()] == [SHIPPED]
    monkeypatch.setitem(sys.modules, "scipy", None)
    assert "pip install scipy" in fit(sweeps[0], status=1).stderr
