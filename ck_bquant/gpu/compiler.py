"""Compiles instances, with the compiler of each architecture's maker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ck_bquant.gpu import hip_clang, nvrtc
from ck_bquant.gpu.launch import Instance
from ck_bquant.gpu.target import AMD_ARCHS

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the headers inside the package; a checkout has them beside it.
INCLUDE = _PACKAGE / "include" if (_PACKAGE / "include").is_dir() else _PACKAGE.parent / "include"


class Compiler(Protocol):
    """A module. Its functions raise RuntimeError if the compiler is missing, or fails."""

    @property
    def OPTIONS(self) -> tuple[str, ...]: ...  # noqa: N802

    @property
    def SUFFIX(self) -> str: ...  # noqa: N802

    def version(self) -> str: ...

    def build(self, instance: Instance, arch: str, include: Path) -> tuple[bytes, str]: ...


@dataclass(frozen=True)
class Compiled:
    code: bytes
    log: str
    """With the compiler's report of registers and spills."""


def compiler_for(arch: str) -> Compiler:
    return hip_clang if arch in AMD_ARCHS else nvrtc


def compile_instance(instance: Instance, arch: str) -> Compiled:
    return Compiled(*compiler_for(arch).build(instance, arch, INCLUDE))
