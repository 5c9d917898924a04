"""The cost model of the portable pipeline, which is rough."""

from dataclasses import dataclass

from ck_bquant.gpu.gemm.rates import Cycles, MemoryTime, soft_max


@dataclass(frozen=True)
class PortableWork:
    waits: float
    """For memory, one after another, on a multiprocessor."""
    tokens: float
    """The values of A that it converts, as the next are those of B."""
    weights: float
    products: float
    tensor_us: float
    """At the card's peak rate."""
    memory_bytes: float


@dataclass(frozen=True)
class PortableRates:
    launch: float
    load_latency: float
    token: Cycles
    weight: Cycles
    product: Cycles
    tensor: float
    memory: MemoryTime
    sharpness: float

    def estimate(self, w: PortableWork) -> float:
        own = w.waits * self.load_latency + w.tokens * self.token + w.weights * self.weight + w.products * self.product
        return self.launch + soft_max(self.sharpness, own, w.tensor_us * self.tensor, w.memory_bytes * self.memory)
