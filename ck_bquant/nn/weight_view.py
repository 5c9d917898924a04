"""What a quantized layer's `.weight` is: a dense tensor to look at, with no memory of its own."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from ck_bquant.ops.gemm import gemm
from ck_bquant.tensor import QuantTensor

aten = torch.ops.aten

SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_ASSIGNMENTS = (torch.Tensor.__setitem__, SET_DATA)  # these would change a temporary, and so appear to work
NEED_MEMORY = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_POWERS = {aten.mul_.Tensor: 1, aten.mul_.Scalar: 1, aten.div_.Tensor: -1, aten.div_.Scalar: -1}
_IN_PLACE = tuple(
    getattr(torch.Tensor, name)
    for name in dir(torch.Tensor)
    if re.fullmatch(r"(?!requires_grad)[a-z].*_|__(setitem|iadd|isub|imul|itruediv)__", name)
)
_ALIASES = (torch.Tensor.detach, vars(torch._C.TensorBase)["data"].__get__)
_ADVICE = "use load_state_dict, or name the layer in quantize_model's skip"


def weight_of(layer: Any, order: torch.Tensor | None = None) -> torch.Tensor:
    """`order` says which column of the result each column of `layer.qweight` is."""
    if torch.compiler.is_dynamo_compiling():
        return _dense_values(layer.qweight, layer.dtype, order).as_subclass(TracedWeight)
    if is_fake(layer._buffers["codes"]):
        return _dense_values(layer.qweight, layer.dtype, order)
    return WeightView(layer, layer.qweight, layer.dtype, order)


def refuse_write(layer: torch.nn.Module) -> NoReturn:
    raise TypeError(f"the weight of {_name_of(layer)} is quantized, and so read-only; {_ADVICE}")


class WeightView(torch.Tensor):
    """A read-only stand-in for a quantized matrix, for model code that reaches past a layer to its weight.

    Its shape, dtype and device cost nothing. As the weight of `F.linear` it runs the quantized GEMM.
    Any other operation sees a dequantized copy that lasts for that operation.
    """

    _is_hf_initialized = True  # transformers' initializers pass over such a tensor
    _is_param = True  # which makes it an nn.Parameter to isinstance, and so to Module.get_parameter
    layer: torch.nn.Module
    source: QuantTensor
    order: torch.Tensor | None
    is_part: bool
    """Whether this is some other view of `source` than the matrix itself, as after indexing."""

    @staticmethod
    def __new__(
        cls: type[WeightView],
        layer: torch.nn.Module,
        source: QuantTensor,
        dtype: torch.dtype,
        order: torch.Tensor | None,
        part: torch.Tensor | None = None,
    ) -> WeightView:
        place = (source.shape,) if part is None else (part.shape, part.stride(), part.storage_offset())
        # Views of a tensor must agree with it on inference mode, and a layer's weight is not an inference tensor.
        with torch.inference_mode(False):
            view = torch.Tensor._make_wrapper_subclass(cls, *place, dtype=dtype, device=source.device)  # type: ignore[misc]
        view.layer, view.source, view.order, view.is_part = layer, source, order, part is not None
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone()) if self.is_part else f"WeightView({self.source}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        # torch's fused transformer layers step aside for tensors that define this, and call the layers instead.
        if func in _ASSIGNMENTS and isinstance(args[0], WeightView):
            refuse_write(args[0].layer)
        if func in NEED_MEMORY:
            args = [args[0].clone(), *args[1:]]
        elif func == SET_DATA:
            args = [args[0], args[1].clone()]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for written in tree_leaves(written_by(func, args, kwargs)):
            if isinstance(written, WeightView):
                if func not in _POWERS or not _rescale(written, args[1], _POWERS[func]):
                    refuse_write(written.layer)
                return written
        if func.is_view and isinstance(args[0], WeightView):
            return _view(func, args, kwargs)
        if not kwargs and (product := _as_gemm(func, args)) is not None:
            return product
        args, kwargs = tree_map_only(WeightView, _dequantized, (args, kwargs))
        return func(*args, **kwargs)


class TracedWeight(torch.Tensor):
    """`.weight` for torch.compile: the dequantized values, which it drops from the graph unless they are read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _IN_PLACE and isinstance(args[0], TracedWeight)) or isinstance(kwargs.get("out"), TracedWeight):
            raise TypeError(f"a quantized weight cannot be written in compiled code; {_ADVICE}")
        if func in _ALIASES:
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _name_of(layer: torch.nn.Module) -> str:
    """A layer does not know its name, but the callers are likely to hold its model."""
    frames = (info.frame for info in inspect.stack(0))
    models = {id(each): each for frame in frames for each in frame.f_locals.values() if _is_model(each)}
    names = (name for model in models.values() for name, module in model.named_modules() if module is layer)
    return max(names, key=len, default="") or repr(layer)


def _is_model(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module) and "_modules" in vars(value)


def _rescale(view: WeightView, number: object, power: int) -> bool:
    """A power of two changes only the scales. False if they would lose more than a dense weight does."""
    if view.is_part or not isinstance(number, int | float) or math.frexp(number)[0] != 0.5:
        return False
    source, limits = view.source, torch.finfo(view.dtype)
    scales = source.scales if source.outer_scales is None else source.outer_scales
    exact = scales.detach().double() * float(number) ** power
    rounded = exact.to(scales.dtype)
    if not scales.is_meta and not ((rounded.double() - exact).abs() <= limits.smallest_normal * limits.eps).all():
        return False
    scales.detach().copy_(rounded)
    return True


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Another stand-in, since a write to a view of a dequantized copy would be lost in silence."""
    view = args[0]
    if not view.is_part and func is aten.detach.default:
        return WeightView(view.layer, view.source, view.dtype, view.order)
    if not view.is_part and func is aten.t.default and view.order is None:
        return WeightView(view.layer, view.source.mT, view.dtype, None)
    if (composed := func.decompose(*args, **kwargs)) is not NotImplemented:
        return composed  # such as to() and reshape(), which may copy, and come here whole in inference mode
    if func is aten.view.dtype:
        return func(_dequantized(view), *args[1:], **kwargs)
    outline = _placed(torch.empty(view.source.shape, dtype=view.dtype, device="meta"), view)
    parts = func(outline, *args[1:], **kwargs)
    return tree_map_only(
        torch.Tensor, lambda part: WeightView(view.layer, view.source, view.dtype, view.order, part), parts
    )


def _dense_values(source: QuantTensor, dtype: torch.dtype, order: torch.Tensor | None) -> torch.Tensor:
    values = source.dequantize(dtype)
    return values if order is None else values[:, order.argsort()]


def _dequantized(view: WeightView) -> torch.Tensor:
    with torch.inference_mode(False):  # as in __new__, for the operation may return a view of this
        values = _dense_values(view.source, view.dtype, view.order)
        return _placed(values.contiguous(), view) if view.is_part else values


def _placed(whole: torch.Tensor, view: WeightView) -> torch.Tensor:
    return whole.as_strided(view.shape, view.stride(), view.storage_offset())


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen op writes to."""
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return [given.get(parameter.name) for parameter in parameters if parameter.is_write]


def _as_gemm(func: Any, args: Sequence[Any]) -> torch.Tensor | None:
    """The result of the ops that `F.linear` becomes, if only their right operand is quantized."""
    if func is aten.mm.default:
        (a, b), bias = args, None
    elif func is aten.addmm.default:
        bias, a, b = args
    elif func is aten.linear.default:
        a, b, bias = args[0], args[1].t(), args[2] if len(args) > 2 else None
    else:
        return None
    if isinstance(a, WeightView) or not isinstance(b, WeightView) or b.order is not None or b.is_part:
        return None
    return gemm(a, b.source, bias=bias) if bias is None or bias.shape == b.shape[1:] else None
