"""Random problems under random configs, into poisoned outputs between guard bytes."""

from dataclasses import replace

import pytest
import torch
from cases import check
from random_problems import random_problems
from routes import MODEL_MULTIPROCESSORS, Route, on

from ck_bquant.gpu.jit.driver import CudaMachine
from ck_bquant.gpu.target import Target


def run(route, seed, count, target, largest):
    config, cases = random_problems(seed, count, route.device, target, largest)
    for case in cases:
        try:
            check(replace(route, config=config), case)
        except AssertionError as error:
            error.add_note(f"{config}: {case}")
            raise


@on([Route("sm_90a")])
@pytest.mark.parametrize("seed", range(40))
def test_on_the_wave_model(route, seed):
    run(route, seed, 2, replace(Target.named("sm_90a"), multiprocessors=MODEL_MULTIPROCESSORS), largest=(150, 256, 520))


@on([Route("gpu")])
@pytest.mark.parametrize("seed", range(300))
def test_on_the_gpu(route, seed):
    run(route, seed, 7, CudaMachine.of(torch.device("cuda", 0)).target, largest=(600, 768, 1100))
