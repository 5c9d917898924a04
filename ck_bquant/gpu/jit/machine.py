"""What the GPU back end needs of the thing that runs its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ck_bquant.gpu.jit.cache import code_object
from ck_bquant.gpu.jit.launch import Instance, Launch
from ck_bquant.gpu.target import Target
from ck_bquant.plan.runner import Places


@dataclass(frozen=True)
class Machine:
    """This class stands for a GPU that need not be there: it plans and compiles. Its subclasses also run kernels."""

    target: Target

    def load(self, instance: Instance) -> object:
        """Does all that a kernel needs before its first launch. Several threads may call this."""
        return code_object(instance, self.target.build)

    def bind(self, launches: Sequence[Launch], places: Places) -> Callable[..., None]:
        """As Backend.bind."""
        raise RuntimeError(f"there is no {self.target.arch} to run on")
