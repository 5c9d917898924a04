"""What a new user meets first: the README's code, the example and the CMake package."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent

CONSUMER = """
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES CXX)
find_package(ck_bquant 0.1 CONFIG REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE ck_bquant::ck_bquant)
"""
MAIN = """
#include <ck_bquant/numeric/types.hpp>
static_assert(sizeof(ck_bquant::bf16) == 2);
int main() {}
"""


def test_the_readmes_code():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code, {})


def test_the_example(capsys):
    with torch.enable_grad():  # undoes the example's global switch
        runpy.run_path(str(ROOT / "examples" / "quantize_mlp.py"))
    assert "The same output after loading: True" in capsys.readouterr().out


@pytest.mark.skipif(shutil.which("cmake") is None, reason="there is no cmake")
def test_the_headers_install_as_a_cmake_package(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER)
    (tmp_path / "main.cpp").write_text(MAIN)
    for arguments in (
        ["-S", ROOT, "-B", "library", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"],
        ["--install", "library", "--prefix", tmp_path / "prefix"],
        ["-S", ".", "-B", "consumer", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}"],
        ["--build", "consumer"],
    ):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
