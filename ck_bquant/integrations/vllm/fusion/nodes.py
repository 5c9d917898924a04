"""Reads and adds the nodes of a functional FX graph, each of which holds a fake result."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node, map_arg

GEMM = torch.ops.ck_bquant.gemm.default


def fake(node: Node) -> Any:
    return node.meta["val"]


def arguments_of(node: Node) -> dict[str, Any]:
    """By the names in its op's schema. Those left at their defaults are absent."""
    return dict(zip(names_in(node.target), node.args, strict=False)) | dict(node.kwargs)


def names_in(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def call_before(place: Node, op: Any, *arguments: Any) -> Node:
    with place.graph.inserting_before(place):
        node = place.graph.call_function(op, arguments)
    tensors = [fake(each) for each in node.all_input_nodes]
    with torch._guards.detect_fake_mode(tensors):  # type: ignore[union-attr]
        node.meta["val"] = op(*map_arg(arguments, fake))
    _note_inputs(node)
    return node


def results_of(node: Node, place: Node) -> list[Node]:
    """Of an op that returns a list."""
    return [call_before(place, operator.getitem, node, index) for index in range(len(fake(node)))]


def update(node: Node, changes: Mapping[str, Any]) -> None:
    """`changes` has arguments by their names."""
    arguments = arguments_of(node) | dict(changes)
    node.args, node.kwargs = tuple(arguments[name] for name in names_in(node.target)), {}
    _note_inputs(node)


def _note_inputs(node: Node) -> None:
    """Inductor fits the arguments' strides and lengths to these."""
    node.meta["eager_input_vals"] = map_arg(node.args, fake), {}
