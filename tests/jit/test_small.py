"""Our own products, convolutions and sort, against torch's."""

import itertools
import math

import pytest
import torch

import trl_agents as ta
from trl_agents._jit.compile.native import convolutions, routines, small
from trl_agents._jit.compile.native.wrapper_calls import Operation

aten = torch.ops.aten

SIDES = (1, 2, 3, 5, 8, 9, 15, 16, 17, 31, 33, 64, 70, 100)


def run(operation):
    """Whether it is one for our routines, which then carry it out."""
    calls = small.as_routines(operation) or convolutions.as_products(operation)
    for name, words in calls:
        routines.Routine(routines._shipped(*name.split(".")), *words)()
    return bool(calls)


def framed(rows, columns, turned):
    """Two matrices with NaN all around them, which shows any read or write outside."""
    shape = (columns, rows) if turned else (rows, columns)
    frame = torch.full((2, shape[0] + 2, shape[1] + 40), torch.nan)
    inside = frame[:, 1:-1, 20:-20].normal_()
    return frame, inside.mT if turned else inside


@pytest.mark.parametrize("turned", list(itertools.product([False, True], repeat=2)))
def test_products_of_every_size_and_layout(turned):
    for rows, inner, columns in itertools.product(SIDES, (1, 4, 15, 16, 21, 64), SIDES):
        left, right = framed(rows, inner, turned[0])[1], framed(inner, columns, turned[1])[1]
        left[1, 0, -1] = torch.inf
        frame, result = framed(rows, columns, False)
        taken = run(Operation(aten.bmm.out, [left, right, result], [None]))
        assert taken == (max(rows, columns) >= 16)
        if taken:
            expected = (left.double() @ right.double()).float()
            assert torch.allclose(result, expected, atol=3e-5), (rows, inner, columns)
            assert (~frame.isnan()).sum() == result.numel()


def test_convolutions_and_their_gradients():
    frames, taken = [], 0

    def like(shape):
        """Channels last, with NaN before and after."""
        frames.append(torch.full((math.prod(shape) + 64,), torch.nan))
        if len(shape) == 1:
            return frames[-1][32:-32].normal_()
        return frames[-1][32:-32].normal_().view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)

    for count, channels, filters, (kernel, strides) in itertools.product(
        (1, 7),
        (1, 4, 16, 40),
        (8, 16, 48, 112),
        [((1, 1), [1, 1]), ((3, 3), [2]), ((2, 4), [3, 1]), ((9, 12), [1, 1]), ((1, 4), [2, 5])],
    ):
        x, weights = like((count, channels, 9, 12)), like((filters, channels, *kernel))
        bias = like([filters]) if channels != 4 else None
        options = strides, [0, 0], [1, 1], False, [0, 0], 1
        exact = [None if t is None else t.double() for t in (x, weights, bias)]
        expected = aten.convolution(*exact, *options)
        y, gradient = like(expected.shape), like(expected.shape)
        if not run(Operation(aten.convolution.default, [x, weights, bias, *options], [y])):
            assert filters == 8 or weights.numel() > 2**17
            continue
        torch.testing.assert_close(y, expected.float(), rtol=1e-4, atol=3e-4)
        wanted = [channels * kernel[1] % 16 == 0, True, bias is not None]
        found = [like(x.shape), like(weights.shape), like([filters])]
        rest = [[filters], *options, wanted]
        assert run(
            Operation(aten.convolution_backward.default, [gradient, x, weights, *rest], found)
        )
        expected = aten.convolution_backward(gradient.double(), *exact[:2], *rest)
        for ours, theirs in itertools.compress(zip(found, expected, strict=True), wanted):
            torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=3e-4)
        taken += wanted[0]
    assert taken > 50
    assert all(frame.isnan().sum() == 64 for frame in frames)


@pytest.mark.parametrize("length", [1, 2, 17, 1_000])
def test_the_sort_is_stable_whatever_the_spread(length):
    spread = ta.random.bits(ta.random.key(0), (3, length))
    extremes = torch.tensor([-(2**63), -1, 0, 2**63 - 1])[spread % 4]
    for words in (spread, spread % 5, spread >> 56 << 56, extremes):
        found = [torch.empty_like(words), torch.empty_like(words)]
        assert run(Operation(aten.sort.stable, [words, True, -1, False], found))
        assert all(map(torch.equal, found, words.sort(stable=True)))


def test_only_rising_sorts_of_whole_rows_are_taken_over():
    def function(x):
        return (
            x.argsort(),
            x.sort(0, descending=False)[0],
            x.sort(descending=True)[0],
            x.T.sort()[0],
        )

    words = ta.random.bits(ta.random.key(0), (5, 40))
    assert all(map(torch.equal, ta.jit(function, "compiled")(words), function(words)))
