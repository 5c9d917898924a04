"""The disk cache of compiled kernels.

An entry is a code object followed by its SHA-256, and appears by an atomic rename. Nothing is locked: processes that
race each compile the same bytes, and one that dies leaves no entry.
"""

import contextlib
import functools
import hashlib
from pathlib import Path

import torch

from ck_bquant.files import cache_folder, write_atomically
from ck_bquant.gpu import compiler, hip_clang, nvrtc
from ck_bquant.gpu.launch import Instance

_DIGEST_BYTES = hashlib.sha256().digest_size


def entry_path(instance: Instance, arch: str) -> Path:
    tool = compiler.compiler_for(arch)
    inputs = (instance.source, _headers_digest(), *tool.OPTIONS, arch, tool.version())
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]
    return cache_folder() / "kernels" / arch / f"{instance.name}-{key}{tool.SUFFIX}"


def code_object(instance: Instance, arch: str) -> bytes:
    """From the cache if it is there and whole; otherwise compiled, and stored if the folder allows."""
    path = entry_path(instance, arch)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        code = entry[:-_DIGEST_BYTES]
        if hashlib.sha256(code).digest() == entry[-_DIGEST_BYTES:]:
            return code
    code = compiler.compile_instance(instance, arch).code
    with contextlib.suppress(OSError):
        write_atomically(path, code + hashlib.sha256(code).digest())
    return code


def describe_installation() -> dict[str, str]:
    try:
        version = (hip_clang if torch.version.hip else nvrtc).version()
    except RuntimeError as error:
        version = f"none ({str(error).splitlines()[0]})"
    return {"GPU compiler": version, "kernel cache": str(cache_folder())}


@functools.cache
def _headers_digest() -> str:
    digest = hashlib.sha256()
    for header in sorted(compiler.INCLUDE.rglob("*.hpp")):
        digest.update(header.relative_to(compiler.INCLUDE).as_posix().encode() + header.read_bytes())
    return digest.hexdigest()
