"""Steps that run before or after a kernel, for the parts of a Problem that it does not do itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ck_bquant.backends import Runner
from ck_bquant.packing import aligned_pitch, aligned_rows
from ck_bquant.problem import Problem, Quantized, Strided
from ck_bquant.quantization import quantize, round_trip
from ck_bquant.scheme import E8M0, Scheme
from ck_bquant.tensor import QuantTensor

_ACTIVATION_PASSES = 4
"""Over the sums, about, in torch's kernels for a gate, a product and a copy."""
SHIFTED_A, _SHIFTED_B = Scheme("e4m3", (1, 128), E8M0), Scheme("e4m3", (1, -1), E8M0)


@dataclass(frozen=True)
class Rounding:
    """A problem's `a_quant`, or else a copy to aligned rows, for a back end that needs less ado than `around`."""

    problem: Problem
    widened_to: torch.dtype | None = None


@dataclass(frozen=True)
class Step:
    words: str
    bytes_moved: int
    around: Callable[[Runner], Runner] | None
    """None where the kernel's runner sees to it."""
    rounding: Rounding | None = None
    launches: int = 1
    fixed_bytes: int = 0
    """Moved too, whatever M is."""
    unshifted: Problem | None = None
    """For the step that shifts exponents, the problem that it starts from."""


@dataclass(frozen=True)
class Chain:
    """What is left of a problem, and the steps taken out of it, outermost first.

    Each method returns a longer chain, or this one if there is nothing to take out.
    """

    problem: Problem
    steps: tuple[Step, ...] = ()

    def around(self, run: Runner) -> Runner:
        """The runner of the whole problem, given one for what is left."""
        for step in reversed(self.steps):
            run = step.around(run) if step.around else run
        return run

    def split_at_rounding(self) -> tuple[Chain, Rounding | None]:
        """The steps outside the rounding of A, and that rounding, if its result goes straight to the kernel."""
        steps = [step for step in self.steps if step.around]
        if steps and steps[-1].rounding:
            return Chain(self.problem, tuple(steps[:-1])), steps[-1].rounding
        return self, None

    @property
    def unshifted(self) -> Problem | None:
        return next((step.unshifted for step in self.steps if step.unshifted), None)

    def words(self) -> list[str]:
        return [step.words for step in self.steps]

    def without_out_quant(self) -> Chain:
        p = self.problem
        if not (scheme := p.out_quant):
            return self

        def finish(values: torch.Tensor, out: None) -> QuantTensor:
            return quantize(values, scheme)

        return self._after("the output is quantized afterwards", replace(p, out_quant=None), finish)

    def without_activation(self, dtype: torch.dtype = torch.float32) -> Chain:
        """`dtype` is that of the sums that it is then applied to."""
        if not (activation := self.problem.activation):
            return self
        chain = self.without_out_quant()

        def finish(sums: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
            return out.copy_(activation.function(sums).view(out.shape))

        inner = replace(chain.problem, activation=None, out=Strided(dtype, (self.problem.n, 1)))
        return chain._after(f"{activation.name} runs afterwards", inner, finish, _ACTIVATION_PASSES)

    def with_quantized_a(self) -> Chain:
        p = self.problem
        if not (scheme := p.a_quant):
            return self
        shape = (p.m, p.k)
        inner = replace(p, a=Quantized.made_by(scheme, shape, p.a_data.dtype, p.device), a_quant=None)
        return self._before(
            "A is first quantized", inner, lambda a: quantize(_as_matrix(a, shape), scheme), Rounding(p)
        )

    def with_dense_a(self) -> Chain:
        p = self.problem
        scheme, shape = p.a_quant, (p.m, p.k)
        if not scheme and not isinstance(p.a, Quantized):
            return self
        # bf16 holds any code times a power of two. Kernels may then round B to bf16, which a bf16 result allows.
        is_exact = (scheme.scale_dtype if scheme else p.a.scales.dtype) == E8M0  # type: ignore[union-attr]
        fits_bf16 = is_exact and (p.out.dtype == torch.bfloat16 or p.b.scales.dtype == E8M0)
        dtype = torch.bfloat16 if fits_bf16 else torch.float32
        inner = replace(p, a=Strided(dtype, (p.k, 1)), a_quant=None)
        if scheme:
            words = f"A is first quantized and widened to {dtype}"
            return self._before(
                words, inner, lambda a: round_trip(_as_matrix(a, shape), scheme, dtype).contiguous(), Rounding(p, dtype)
            )
        return self._before(f"A is first widened to {dtype}", inner, lambda a: a.dequantize(dtype).contiguous())

    def with_aligned_a(self) -> Chain:
        p = self.problem
        data = Strided(p.a_data.dtype, (aligned_pitch(p.k, p.a_data.dtype), 1))
        words = "A is first copied to aligned rows"
        if isinstance(p.a, Quantized):
            return self._before(words, replace(p, a=replace(p.a, data=data)), QuantTensor.with_aligned_rows)
        return self._before(words, replace(p, a=data), aligned_rows, Rounding(replace(p, a_quant=None)))

    def with_shifted_exponents(self) -> Chain:
        """For MXFP8 operands. The kernel's runner does it, and checks the result."""
        p = self.problem
        a = Quantized.made_by(SHIFTED_A, (p.m, p.k), torch.float32, p.device)
        b = Quantized.made_by(_SHIFTED_B, (p.n, p.k), torch.float32, p.device).transposed()
        words = "blocks first take their neighbours' exponents, and bf16 takes over if that loses too much"
        moved = p.m * (p.k * (p.a_data.dtype.itemsize + 1) + p.n // 4)
        step = Step(words, moved, None, launches=4, fixed_bytes=2 * p.n * p.k, unshifted=p)
        return Chain(replace(p, a=a, b=b, a_quant=None), (*self.steps, step))

    def transposed(self) -> Chain:
        """Swaps two quantized operands. The kernel's runner swaps their addresses, so the tensors stay as they are."""
        p = self.problem
        assert isinstance(p.a, Quantized)
        inner = replace(p, m=p.n, a=p.b.transposed(), b=p.a.transposed(), transposed=True)
        return Chain(inner, (*self.steps, Step("A and B trade places", 0, None)))

    def _before(
        self, words: str, inner: Problem, change: Callable[[Any], Any], rounding: Rounding | None = None
    ) -> Chain:
        def around(run: Runner) -> Runner:
            return lambda a, b, bias, offsets, out: run(change(a), b, bias, offsets, out)

        moved = inner.m * inner.k * (self.problem.a_data.dtype.itemsize + inner.a_data.dtype.itemsize)
        return Chain(inner, (*self.steps, Step(words, moved, around, rounding)))

    def _after(self, words: str, inner: Problem, finish: Callable[[torch.Tensor, Any], Any], passes: int = 2) -> Chain:
        shape, dtype, device = (inner.m, inner.out_columns), inner.out.dtype, inner.device

        def around(run: Runner) -> Runner:
            return lambda a, b, bias, offsets, out: finish(
                run(a, b, bias, offsets, torch.empty(shape, dtype=dtype, device=device)), out
            )

        return Chain(inner, (*self.steps, Step(words, passes * shape[0] * shape[1] * dtype.itemsize, around)))


def _as_matrix(a: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    return a if a.ndim == 2 else a.view(shape)
