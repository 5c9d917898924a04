"""The public operators as torch.library custom ops, which is how compilers and other tracers see them.

An eager call never comes here: the dispatcher would cost more than the launch.
"""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("ck_bquant", "DEF")
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_dynamo = torch.compiler.is_dynamo_compiling


def is_tracing() -> bool:
    """Whether this thread's tensors are watched, and may have no memory. It is False inside a custom op.

    torch.compiler.is_compiling() would also be True in other threads, and misses make_fx and fake tensors.
    """
    return _is_dynamo() or _dispatch_modes() > 0 or _is_jit_tracing()


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The op. `real` checks the arguments; `fake` only allocates results like those of `real`."""
    name = schema.partition("(")[0]
    # With exact strides, a compiled call plans the same kernel as the eager call.
    _library.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ck_bquant::{name}", fake, lib=_library)
    return getattr(torch.ops.ck_bquant, name).default
