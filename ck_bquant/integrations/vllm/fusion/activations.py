"""Moves an activation into the epilogue of the GEMM before it."""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.utils._python_dispatch import _disable_current_modes

from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.integrations.vllm.fusion.nodes import GEMM, arguments_of, fake, update
from ck_bquant.tensor_ops.probing import known_activation

_CASTS = (torch.ops.prims.convert_element_type.default, torch.ops.aten._to_copy.default)
_CUTS = (torch.ops.aten.slice.Tensor, torch.ops.aten.split.Tensor, torch.ops.aten.split_with_sizes.default)
_WHOLE_TILES = 128
"""With other widths, a gate may run apart from the GEMM, and slower than in the compiler's kernel."""


def fuse_activations(graph: Graph) -> list[str]:
    """Returns the name of each that it has moved. Releases of torch break a function up differently, so its values
    tell which it is."""
    names = []
    for gemm in graph.find_nodes(op="call_function", target=GEMM):
        if arguments_of(gemm)["activation"] is not None or fake(gemm).ndim != 2:
            continue
        steps = _steps_after(gemm)
        if not steps or not _has_one_result(gemm, steps):
            continue
        with _disable_current_modes():
            activation = known_activation(partial(_evaluate, gemm, steps), int(fake(gemm).shape[1]))
        if activation and not (activation.is_gated and fake(steps[-1]).shape[1] % _WHOLE_TILES):
            update(gemm, {"activation": activation.name})
            gemm.meta = {**gemm.meta, "val": fake(steps[-1]), "tensor_meta": None}
            steps[-1].replace_all_uses_with(gemm)
            for step in reversed(steps):
                graph.erase_node(step)
            names.append(activation.name)
    return names


def _steps_after(gemm: Node) -> list[Node]:
    """In their order, all that depend on its result alone and treat each row alike."""
    known, steps = {gemm}, []
    for node in gemm.graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "call_function" and inputs and known.issuperset(inputs) and _stays_in_its_row(node):
            known.add(node)
            steps.append(node)
    return steps


def _stays_in_its_row(node: Node) -> bool:
    if node.target in _CASTS:
        return fake(node).dtype in ACTIVATION_DTYPES and fake(node).device == fake(node.all_input_nodes[0]).device
    if node.target in _CUTS:
        return arguments_of(node).get("dim", 0) in (1, -1)
    return node.target is operator.getitem or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _has_one_result(gemm: Node, steps: list[Node]) -> bool:
    """Whether the graph needs only the last step, and the GEMM can write that."""
    result = fake(steps[-1])
    is_closed = all(user in steps for node in (gemm, *steps[:-1]) for user in node.users)
    return is_closed and getattr(result, "dtype", None) == fake(gemm).dtype and result.is_contiguous()


def _evaluate(gemm: Node, steps: list[Node], sums: torch.Tensor) -> torch.Tensor:
    """Without the casts, as the epilogue rounds only once."""
    values: dict[Node, Any] = {gemm: sums}
    for step in steps:
        arguments, options = map_arg((step.args, step.kwargs), values.__getitem__)
        values[step] = arguments[0] if step.target in _CASTS else step.target(*arguments, **options)  # type: ignore[operator]
    return values[steps[-1]]  # type: ignore[no-any-return]
