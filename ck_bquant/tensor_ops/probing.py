"""Tells what someone else's function computes, from its values."""

from collections.abc import Callable, Iterable

import torch

from ck_bquant.formats.activations import ACTIVATIONS, Activation


class Random:
    """The same values each time, whatever the default device and dtype, and with the global generator untouched."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


def known_activation(
    function: Callable[[torch.Tensor], torch.Tensor], width: int = 256, others: Iterable[Activation] = ()
) -> Activation | None:
    """The one that `function` is, over rows of fp32. Models vary limits and the order of gate and up under one name."""
    sizes = torch.logspace(-1, 4, 64, device="cpu")[:, None]
    sums = Random()(len(sizes), width) * sizes.float()
    theirs = function(sums.clone())
    # An absolute tolerance that grows with the inputs allows for other ways of rounding the same function.
    tolerance = 1e-5 * sizes * sizes.clamp(max=1) + 1e-5 * theirs.abs()
    for known in (*ACTIVATIONS.values(), *others):
        fits = theirs.shape == (len(sizes), width / 2 if known.is_gated else width)
        if fits and ((known.function(sums) - theirs).abs() <= tolerance).all():
            return known
    return None
