"""Recognizes the experts and the routers of transformers' MoE models."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ck_bquant.formats.activations import Activation, activation_named, name_with_constants
from ck_bquant.nn.dense_linears import has_hooks
from ck_bquant.nn.experts import QuantExperts
from ck_bquant.nn.routed_experts import RoutedExperts, TorchActivation, route_presorted
from ck_bquant.plan.experts import INPUT_SCALES
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor
from ck_bquant.tensor_ops.probing import Random, known_activation

_GATED, _UNGATED = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")
ROUTERS = ("gate", "router", "shared_expert_gate")
_TRIAL_WIDTH = 4


class ExpertsLayout(NamedTuple):
    is_transposed: bool
    """The stacks are [E, K, N]."""
    activation: Activation
    is_presorted: bool
    """The module is called as Llama 4's is."""

    @property
    def stacks(self) -> tuple[str, str]:
        return stack_names(self.activation)

    @property
    def biases(self) -> tuple[str, ...]:
        return _biases_of(self.stacks)

    def quantized(
        self,
        weights: Sequence[QuantTensor],
        biases: Sequence[torch.Tensor | None],
        a_quant: Scheme | None,
        dtype: torch.dtype,
        input_scales: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> nn.Module:
        """What stands in for the module. Weights and biases are in the order of `stacks`."""
        options: dict[str, Any] = {
            "gate_up_bias": biases[0],
            "down_bias": biases[1],
            "a_quant": a_quant,
            "dtype": dtype,
            "weights_on_input": self.is_presorted,
            **dict(zip(INPUT_SCALES, input_scales or (), strict=False)),
        }
        gate_up, down = weights
        if isinstance(self.activation, TorchActivation):
            return self.adapted(RoutedExperts(gate_up, down, self.activation, **options))
        return self.adapted(QuantExperts(gate_up, down, activation=self.activation.name, **options))

    def adapted(self, experts: nn.Module) -> nn.Module:
        """Makes `experts` take the arguments that the module does."""
        if self.is_presorted:
            experts.register_forward_pre_hook(route_presorted)
        return experts


def skip_presorting(block: nn.Module) -> None:
    """Where `block` has just been given quantized experts, for which it would copy every token for every expert."""
    if type(block).__name__ == "Llama4TextMoe":
        from ck_bquant.nn.llama4 import route_once  # it imports transformers

        route_once(block)


def stack_names(activation: Activation) -> tuple[str, str]:
    return _GATED if activation.is_gated else _UNGATED


def experts_layout(module: Any) -> ExpertsLayout | None:
    """None unless `moe` computes what `module` does, so that replacing it drops no behaviour."""
    stacks = _GATED if _GATED[0] in module._parameters else _UNGATED
    if any(getattr(module._parameters.get(name), "ndim", 0) != 3 for name in stacks):
        return None
    if {name for name, _ in module.named_parameters()} not in ({*stacks}, {*stacks, *_biases_of(stacks)}):
        return None
    if "forward" in vars(module) or any(map(has_hooks, module.modules())):
        return None
    if getattr(module, "has_post_expert_norm", False) or next(module.buffers(), None) is not None:
        return None
    # transformers' experts interface says how the stacks lie. Llama 4 predates it.
    is_presorted = len(inspect.signature(module.forward).parameters) == 1
    is_transposed = getattr(module, "is_transposed", is_presorted)
    try:
        hollow = _with_parameters(module, {})
        layout = ExpertsLayout(is_transposed, _activation_of(hollow, stacks == _GATED), is_presorted)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return layout if _does_no_more(module, layout) else None
    except Exception:  # it needs more than these weights and inputs
        return None


def routers_of(model: nn.Module) -> set[nn.Module]:
    """With all that they contain. They are tiny, and a small error in one changes which experts a token gets."""
    parents = (module._modules for module in model.modules() if "experts" in module._modules)
    routers = (router for children in parents for name in ROUTERS if (router := children.get(name)) is not None)
    return {part for router in routers for part in router.modules()}


def _biases_of(stacks: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{name}_bias" for name in stacks)


def _with_parameters(module: Any, parameters: dict[str, torch.Tensor]) -> Any:
    """A copy that has these in place of its own."""
    kept = (*module.parameters(), getattr(module, "config", None))
    other = copy.deepcopy(module, memo={id(each): each for each in kept})
    other._parameters = {name: parameters.get(name) for name in module._parameters}
    return other


class _ModelsActivation:
    """What a module of experts does between its two products. Unlike a bound private method, it can be pickled."""

    def __init__(self, module: Any, is_gated: bool) -> None:
        self._module, self._is_gated = module, is_gated

    def __call__(self, sums: torch.Tensor) -> Any:
        if not self._is_gated:
            return self._module.act_fn(sums)
        if hasattr(self._module, "_apply_gate"):
            return self._module._apply_gate(sums)
        gate, up = sums.chunk(2, dim=-1)
        return self._module.act_fn(gate) * up


def _activation_of(module: Any, is_gated: bool) -> Activation:
    function = _ModelsActivation(module, is_gated)
    if known := known_activation(function, others=_with_constants_of(module)):
        return known
    if not is_gated:
        return TorchActivation(type(module).__name__, function)
    is_concatenated = getattr(module, "is_concatenated", True)
    return TorchActivation(type(module).__name__, function, "halves" if is_concatenated else "interleaved")


def _with_constants_of(module: Any) -> Iterator[Activation]:
    """The SwiGLUs that its attributes suggest."""

    def positive(*names: str) -> list[float]:
        values = (getattr(module, name, None) for name in names)
        return [value for value in values if isinstance(value, int | float) and 0 < value < 1e30]

    limits, alphas = positive("limit", "swiglu_limit"), [1.0, *positive("alpha", "swiglu_alpha")]
    for kind, limit, alpha, beta in itertools.product(("swiglu", "clamped_swiglu"), limits, alphas, (0, 1)):
        yield activation_named(name_with_constants(kind, limit=limit, alpha=alpha, beta=beta))


def _does_no_more(module: Any, layout: ExpertsLayout) -> bool:
    """Whether the module's own forward is a weighted sum of its experts, on narrow stand-ins for its weights."""
    random, width = Random(), _TRIAL_WIDTH * (2 if layout.activation.is_gated else 1)
    count, hidden = len(module.down_proj), module.down_proj.shape[2 if layout.is_transposed else 1]
    # Every expert is a window on the same values, one further along.
    first = (random(count + width - 1, hidden) / hidden**0.5).unfold(0, width, 1)
    second = random(count + _TRIAL_WIDTH - 1, hidden).unfold(0, _TRIAL_WIDTH, 1).mT
    has_bias = module._parameters.get(layout.biases[0]) is not None
    biases = random(count, width) * has_bias, random(count, hidden) * has_bias
    stacks = (first, second) if layout.is_transposed else (first.mT, second.mT)
    stand_ins = zip((*layout.stacks, *layout.biases), (*stacks, *biases) if has_bias else stacks, strict=False)
    trial = _with_parameters(module, dict(stand_ins))

    def expert(index: int, row: torch.Tensor) -> torch.Tensor:
        return layout.activation.function(row @ first[index] + biases[0][index]) @ second[index] + biases[1][index]

    if layout.is_presorted:
        ids = torch.arange(count, device="cpu").repeat_interleave(-(-16 // count))[:, None]
        weights = torch.ones_like(ids)
        if has_bias or expert(0, 0 * random(hidden)).any():
            return False
    else:
        ids = torch.arange(2 * max(count // 2 + 1, 16), device="cpu").view(-1, 2) % count
        weights = random(*ids.shape)
    x = random(len(ids), hidden) * torch.logspace(-1, 3, len(ids), device="cpu")[:, None]
    expected = torch.zeros_like(x)
    for token, experts in enumerate(ids.tolist()):
        for index, weight in zip(experts, weights[token], strict=True):
            expected[token] += weight * expert(index, x[token])

    forward, routing = inspect.unwrap(type(module).forward), () if layout.is_presorted else (ids, weights)
    if len(inspect.signature(forward).parameters) != 2 + len(routing):
        return False
    outputs = [forward(trial.train(training), x.clone(), *routing) for training in (False, True)]
    # A row whose gates are all shut is next to nothing, and has only its rounding to show.
    limits = 1e-3 * (expected.norm(dim=1) + 1e-2 * x.norm(dim=1))
    return all(each.shape == x.shape and ((each - expected).norm(dim=1) <= limits).all() for each in outputs)
