"""The parts of the vLLM plugin that need no vLLM. `make test-vllm` runs the rest in a real engine."""

import subprocess
import sys
from pathlib import Path

import pytest

from ck_bquant.integrations.vllm import versions


def test_the_entry_point_imports_nothing_of_ours_and_no_torch():
    code = "import sys, ck_bquant_vllm; print(sorted({'ck_bquant', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, text=True) == "[]\n"


@pytest.mark.parametrize("found", ["0.27.0", "0.360.1", "1.0.0rc1"])
def test_an_untested_version_is_named(monkeypatch, found):
    monkeypatch.setattr(versions, "version", lambda name: found)
    monkeypatch.delenv("CK_BQUANT_ANY_VLLM", raising=False)
    with pytest.raises(ValueError, match=f"vLLM is {found}.*expected 0.26 or 0.36.*CK_BQUANT_ANY_VLLM"):
        versions.check_version()
    monkeypatch.setenv("CK_BQUANT_ANY_VLLM", "1")
    versions.check_version()
