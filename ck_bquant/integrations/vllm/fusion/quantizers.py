"""Moves a GEMM's `a_quant` into whatever makes its input."""

import torch
from torch.fx import Graph, Node

from ck_bquant.integrations.vllm.fusion.nodes import GEMM, arguments_of, call_before, fake, names_in, results_of, update
from ck_bquant.ops.tracing.arguments import flat_operand, result_from, scheme_from

_QUANTIZING_GEMM = torch.ops.ck_bquant.gemm_quantized.default


def fuse_quantizers(graph: Graph) -> list[str]:
    """Between two GEMMs. Returns the option's name for each."""
    names = []
    for gemm in graph.find_nodes(op="call_function", target=GEMM):
        if fake(gemm).ndim == 2 and (scheme := shared_a_quant([gemm])):
            arguments = arguments_of(gemm)
            ours = call_before(gemm, _QUANTIZING_GEMM, *(arguments[name] for name in names_in(GEMM)), scheme)
            parts = results_of(ours, gemm)
            for reader in list(gemm.users):
                take_quantized(reader, parts, scheme)
            graph.erase_node(gemm)
            names.append("out_quant")
    return names


def shared_a_quant(results: list[Node]) -> str | None:
    """None unless all that read them are GEMMs that quantize it alike."""
    schemes = {
        arguments_of(user)["a_quant"] if user.target is GEMM and user.args[0] is node else None
        for node in results
        for user in node.users
    }
    return schemes.pop() if len(schemes) == 1 else None


def take_quantized(gemm: Node, parts: list[Node], scheme: str | None) -> None:
    dense = fake(arguments_of(gemm)["a"])
    flat = flat_operand("a", result_from([fake(part) for part in parts], dense.shape[1], scheme_from(scheme)))
    nodes = {id(fake(part)): part for part in parts}
    changes = {name: nodes.get(id(value), value) for name, value in zip(names_in(GEMM), flat, strict=False)}
    rows = call_before(gemm, torch.ops.aten.sym_size.int, parts[0], 0)
    update(gemm, changes | {"a_shape": [rows, int(dense.shape[1])], "a_quant": None})
