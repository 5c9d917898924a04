"""Holds each reader to checkpoints that the real tools write, and to those tools' logits.

python tests/real_tools/check.py WORK_FOLDER [TOOL ...] [--keep]

It needs uv and a package index. Each tool gets an environment of its own in the folder, with this one's torch.
`--keep` rewrites known_layers.safetensors: one layer of each checkpoint, which tests/test_real_tools.py reads.
"""

import argparse
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import torch
from make import LAYER
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ck_bquant as ck

PACKAGES = {
    "llmcompressor": "llmcompressor",
    "modelopt": "nvidia-modelopt",
    "gptqmodel": "gptqmodel",
    "auto_round": "auto-round",
    "bitsandbytes": "bitsandbytes",
}
KNOWN_LAYERS = Path(__file__).with_name("known_layers.safetensors")
BOUND = 0.02
CHAOTIC_BOUND = 0.25
"""For four-bit inputs where the tool runs in bf16: one rounding that differs moves a code by a whole step, and later
layers pass that on. The kept layer is still held to its output closely."""


def python_with(tool, work):
    environment = work / f"{tool}.venv"
    python = environment / "bin" / "python"
    if not (environment / "ready").exists():
        subprocess.run(["uv", "venv", "--clear", "--python", sys.executable, environment], check=True)
        (overrides := work / "overrides.txt").write_text('torch ; sys_platform == "never"\n')
        ours = importlib.metadata.distribution("torch")
        needs = [PACKAGES[tool], "transformers", "accelerate", *(each for each in ours.requires if "extra" not in each)]
        subprocess.run(["uv", "pip", "install", "--python", python, "--override", overrides, *needs], check=True)
        site = next(environment.glob("lib/*/site-packages"))
        for name in {file.parts[0] for file in ours.files} - {".."}:
            (site / name).symlink_to(ours.locate_file(name))
        (environment / "ready").touch()
    return python


@torch.no_grad()
def is_right(folder):
    model, theirs = ck.from_pretrained(folder), load_file(folder.with_suffix(".safetensors"))
    expected, a_quant = theirs["logits"].float(), model.get_submodule(LAYER).a_quant
    error = float((model(theirs["tokens"]).logits - expected).norm() / expected.norm())
    bound = CHAOTIC_BOUND if a_quant and model.dtype == torch.bfloat16 else BOUND
    print(f"{folder.name:28} logits differ by {error:.2%}, of {bound:.0%} allowed")
    return error <= bound


def keep_layers(folders):
    tensors, configs = {}, {}
    if KNOWN_LAYERS.exists():
        tensors, configs = load_file(KNOWN_LAYERS), safe_open(KNOWN_LAYERS, "pt").metadata()
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        config.get("meta", {}).pop("offload_to_disk_path", None)  # of the machine that ran GPTQModel
        configs[folder.name] = json.dumps(config)
        theirs = load_file(folder.with_suffix(".safetensors"))
        stored = load_file(next(folder.glob("*.safetensors")))
        parts = {key.removeprefix(f"{LAYER}."): each for key, each in stored.items() if key.startswith(f"{LAYER}.")}
        parts |= {"input": theirs["input"], "output": theirs["output"]}
        tensors |= {f"{folder.name}/{part}": each for part, each in parts.items()}
    save_file({key: each.clone() for key, each in tensors.items()}, KNOWN_LAYERS, configs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("tools", nargs="*", default=list(PACKAGES))
    parser.add_argument("--keep", action="store_true")
    arguments = parser.parse_args()
    work, folders = arguments.work.resolve(), []
    work.mkdir(parents=True, exist_ok=True)
    for tool in arguments.tools:
        if not any(work.glob(f"{tool}-*.safetensors")):
            command = [python_with(tool, work), Path(__file__).resolve().with_name("make.py"), tool, work]
            subprocess.run(command, check=True, cwd=work)
        folders += sorted(path.with_suffix("") for path in work.glob(f"{tool}-*.safetensors"))
    if wrong := [folder.name for folder in folders if not is_right(folder)]:
        sys.exit(f"the logits of {', '.join(wrong)} differ too much")
    if arguments.keep:
        keep_layers(folders)


if __name__ == "__main__":
    main()
