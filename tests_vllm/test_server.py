"""A trained model answers through `vllm serve`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [
    *("--quantization", "ck_bquant", "--additional-config", '{"ck_bquant": {"scheme": "int4_g32_zp"}}'),
    *("--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}', "--max-model-len", "256"),
    *("--kv-cache-memory-bytes", str(1 << 28), "--gpu-memory-utilization", "0.1", "--served-model-name", MODEL),
]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(port, question):
    body = {"model": MODEL, "messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 12}
    url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
    with _DIRECT.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"]


@pytest.mark.cpu
@pytest.mark.timeout(600)
def test_smollm2_answers(tmp_path):
    folder, log = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]), tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with log.open("w") as file:
        server = subprocess.Popen([*command, *FLAGS], stdout=file, stderr=file, start_new_session=True)
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, "the server ended"
            time.sleep(0.5)
        assert "Paris" in ask(port, "What is the capital of France?")
        assert "ck_bquant runs 120 int4 linear layers" in log.read_text()
    finally:
        print(log.read_text())
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # its own group, which has the engine's processes
        server.wait()
