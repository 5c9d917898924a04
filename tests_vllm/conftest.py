"""The environment of vLLM's engines, which talk to nothing but loopback. Without a GPU, they run on the CPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
CPU_PLUGINS = """
[vllm.general_plugins]
cpu_ops = cpu_ops:register
[vllm.platform_plugins]
cpu_platform = cpu_ops:platform
"""
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool would import torch again for each engine
}
CPU_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "cpu: for vLLM's CPU engine; CUDA_VISIBLE_DEVICES= hides a GPU")
    os.environ.update(ENVIRONMENT | ({} if HAS_GPU else CPU_ENVIRONMENT))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cpu" if HAS_GPU else "gpu"):
            item.add_marker(pytest.mark.skip(reason="there is a GPU" if HAS_GPU else "there is no GPU"))


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    if not HAS_GPU:
        package = folder / "cpu_ops-0.dist-info"  # all that an entry point needs
        package.mkdir()
        (package / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_ops\nVersion: 0\n")
        (package / "entry_points.txt").write_text(CPU_PLUGINS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path]))
        patch.setenv("VLLM_CACHE_ROOT", str(folder / "cache"))
        yield
