"""The environment in which vLLM's engine runs on the CPU, and talks to nothing but loopback."""

import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ENTRY_POINTS = """
[vllm.general_plugins]
cpu_ops = cpu_ops:register
[vllm.platform_plugins]
cpu_platform = cpu_ops:platform
"""
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    package = folder / "cpu_ops-0.dist-info"  # all that an entry point needs
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_ops\nVersion: 0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    paths = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(HERE), *sys.path]),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for name, value in {**ENVIRONMENT, **paths}.items():
            patch.setenv(name, value)
        yield
