"""Replaces vLLM's RMSNorms by ours, which also quantize for the GEMM after them."""

import torch
from torch.fx import Graph, Node

from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.integrations.vllm.fusion.nodes import arguments_of, call_before, fake, results_of
from ck_bquant.integrations.vllm.fusion.quantizers import shared_a_quant, take_quantized

_NORM = torch.ops.ck_bquant.rms_norm_quantize.default


def fuse_norms(graph: Graph) -> list[str]:
    """Returns the public name of each op that it has put in."""
    theirs = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default
    return [_replace(node) for node in list(graph.nodes) if node.target in theirs and _is_plain(node)]


def _is_plain(norm: Node) -> bool:
    """A norm of each head has three axes. The compiler joins that with the rotation after it."""
    arguments = arguments_of(norm)
    x = fake(arguments["x"])
    residual, weight = (arguments.get(name) and fake(arguments[name]) for name in ("x_residual", "weight"))
    return (
        x.ndim == 2
        and weight is not None
        and weight.shape == x.shape[1:]
        and {x.dtype, weight.dtype} <= set(ACTIVATION_DTYPES)
        and (residual is None or (residual.dtype, residual.shape) == (x.dtype, x.shape))
        and arguments.get("variance_size") is None
        and isinstance(arguments["epsilon"], int | float)
    )


def _replace(norm: Node) -> str:
    arguments, graph = arguments_of(norm), norm.graph
    residual = arguments.get("x_residual")
    normed = [user for user in norm.users if user.args[1] == 0] if residual else [norm]
    totals = [user for user in norm.users if user.args[1] == 1] if residual else []
    scheme = shared_a_quant(normed)
    ours = call_before(norm, _NORM, arguments["x"], residual, arguments["weight"], scheme, arguments["epsilon"], None)
    results = results_of(ours, norm)
    for node in totals:
        node.replace_all_uses_with(results[-1])
    for node in normed:
        if scheme is None:
            node.replace_all_uses_with(results[0])
        for gemm in list(node.users):
            take_quantized(gemm, results, scheme)
    for node in dict.fromkeys((*normed, *totals, norm)):
        graph.erase_node(node)
    return f"{'add_' if residual else ''}rms_norm{'_quantize' if scheme else ''}"
