"""Indexing, `cat` and `stack`, against torch's own on the dequantized values."""

import random

import pytest
import torch

import ck_bquant as ck

BLOCKS = [(1, 8), (1, 32), (4, 6), (8, 1), (1, -1), (-1, 4), (-1, -1)]
SEEDS = range(150)


def random_tensor(rng, element, shape):
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float8_e8m0fnu if element == "e2m1" else torch.float16])
    scheme = ck.Scheme(element, rng.choice(BLOCKS), dtype, zero_point="int4" in element and rng.random() < 0.5)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    if rng.random() < 0.3:
        return with_random_outer_scales(rng, ck.quantize(values.mT, scheme)).mT
    tensor = with_random_outer_scales(rng, ck.quantize(values, scheme))
    return rng.choice([ck.QuantTensor.plain, ck.QuantTensor.preshuffle])(tensor)


def with_random_outer_scales(rng, tensor):
    """Powers of two, which stay exact where `cat` has to multiply them into the scales."""
    *stack, rows, columns = tensor.shape
    if not (shape := rng.choice([None, None, None, (1, 1), (rows, 1), (1, columns)])):
        return tensor
    exponents = torch.randint(-3, 4, (*stack, *shape), generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    return tensor.with_fields(outer_scales=2.0**exponents)


def random_case(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 4), rng.randint(1, 40), rng.randint(1, 70)][rng.randint(0, 1) :]
    return rng, rng.choice(["int4", "pk_int4", "int8", "e4m3", "e2m1"]), shape


def random_slice(rng, length):
    start, stop = (rng.choice([None, rng.randint(-length - 2, length + 2)]) for _ in range(2))
    return slice(start, stop, rng.choice([None, None, 1, 2, 5]))


def assert_holds(tensor, values):
    tensor.check_parts()
    assert tensor.shape == values.shape
    assert tensor.dequantize().equal(values)


def test_indexing_keeps_every_value():
    for rng, element, shape in map(random_case, SEEDS):
        tensor, index = random_tensor(rng, element, shape), [random_slice(rng, length) for length in shape]
        if len(shape) == 3 and rng.random() < 0.5:
            index[0] = rng.randrange(-shape[0], shape[0])
        index = rng.choice([tuple(index), index[0], (..., index[-1]), (index[0], ..., index[-1])])
        assert_holds(tensor[index], tensor.dequantize()[index])


def test_cat_keeps_every_value():
    for rng, element, shape in map(random_case, SEEDS):
        dim, tensors = rng.randrange(-len(shape), len(shape)), []
        for _ in range(rng.randint(1, 3)):
            shape[dim] = rng.choice([0, 1, 7, 8, 32])
            tensors.append(random_tensor(rng, element, shape))
        assert_holds(ck.cat(tensors, dim), torch.cat([each.dequantize() for each in tensors], dim))


def test_stack_keeps_every_value():
    for rng, element, shape in map(random_case, SEEDS[:50]):
        tensors = [random_tensor(rng, element, shape[-2:]) for _ in range(rng.randint(1, 3))]
        assert_holds(ck.stack(tensors), torch.stack([each.dequantize() for each in tensors]))


@pytest.mark.parametrize("scheme", ["int4_g128_zp", "fp8_block", "mxfp4"])
def test_cuts_between_blocks_keep_the_format(scheme):
    weight, x = ck.quantize(torch.randn(256, 256), scheme), torch.randn(3, 256)
    for joined in (ck.cat([weight[:128], weight[128:]]), ck.cat([weight[:, :128], weight[:, 128:]], 1)):
        assert (joined.block, joined.nbytes, joined.scales.dtype) == (weight.block, weight.nbytes, weight.scales.dtype)
        assert ck.linear(x, joined).equal(ck.linear(x, weight))


def test_whole_matrices_are_views_and_the_rest_are_copies():
    stack = ck.quantize(torch.randn(3, 16, 64), "int4_g32")
    views, copies = [stack[1], stack[1:2]], [stack[1, :8], stack[1:2, :, :32], ck.cat([stack]), ck.stack([stack[1]])]
    stack.scales.zero_()
    assert not any(each.dequantize().any() for each in views)
    assert all(each.dequantize().any() for each in copies)
    assert len(list(stack)) == 3


def test_bad_input_is_named():
    matrix = ck.quantize(torch.randn(8, 32), "int4_g32")
    stack = ck.stack([matrix, matrix])
    for error, message, call in [
        (TypeError, "indexed by 0", lambda: matrix[0]),
        (TypeError, "indexed by True", lambda: stack[True]),
        (TypeError, "indexed by", lambda: matrix[:, :, :]),
        (TypeError, "indexed by", lambda: matrix[..., ...]),
        (TypeError, "indexed by", lambda: matrix[torch.tensor([0, 1])]),
        (ValueError, "positive steps", lambda: matrix[::-1]),
        (IndexError, "2", lambda: stack[2]),
        (ValueError, "tensors is empty", lambda: ck.cat([])),
        (TypeError, "tensors is a QuantTensor", lambda: ck.cat(stack)),
        (TypeError, r"tensors\[1\] is a Tensor", lambda: ck.cat([matrix, torch.ones(8, 32)])),
        (ValueError, r"tensors\[1\].element", lambda: ck.cat([matrix, ck.quantize(torch.ones(8, 32), "mxfp4")])),
        (ValueError, r"tensors\[1\].device", lambda: ck.cat([matrix, matrix.to("meta")])),
        (ValueError, "dim is 2", lambda: ck.cat([matrix], 2)),
        (ValueError, "differ only along", lambda: ck.cat([matrix, matrix[:4]], 1)),
        (ValueError, "one shape", lambda: ck.stack([matrix, matrix[:4]])),
        (ValueError, "matrices", lambda: ck.stack([stack])),
    ]:
        with pytest.raises(error, match=message):
            call()
