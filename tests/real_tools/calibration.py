"""Runs examples/calibrate.py on a tiny model, and holds its checkpoint to less error than rounding to nearest has.

python tests/real_tools/calibration.py WORK_FOLDER

It installs llm-compressor as check.py does, and may share that folder.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
from check import python_with
from make import LAYER, TOKENS, loaded, write_dense

import ck_bquant as ck

ROOT = Path(__file__).resolve().parents[2]


@torch.no_grad()
def main(work):
    work.mkdir(parents=True, exist_ok=True)
    dense, folder, text = work / "uncalibrated", work / "calibrated", work / "calibration.txt"
    write_dense(dense)
    tokens = TOKENS.view(1, -1) % 70 + 30  # other words begin with a special token, which the tokenizer splits off
    text.write_text(" ".join(f"w{token}" for token in tokens[0].tolist()))
    command = [python_with("llmcompressor", work), ROOT / "examples" / "calibrate.py", dense, folder, text]
    subprocess.run(command, check=True, cwd=work, env={**os.environ, "PYTHONPATH": str(Path(ck.__file__).parents[1])})

    calibrated, rounded = ck.from_pretrained(folder), ck.quantize_model(loaded(dense), "int4_g32")
    weight = calibrated.get_submodule(LAYER).qweight
    assert (weight.element, weight.block) == ("int4", (1, 32))
    expected = loaded(dense)(tokens).logits.float()
    errors = [float((model(tokens).logits - expected).norm() / expected.norm()) for model in (calibrated, rounded)]
    print("The logits differ by {:.1%} with calibration, and by {:.1%} without".format(*errors))
    assert errors[0] < 0.9 * errors[1]


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
