"""Our own products and sort, against torch's."""

import itertools

import pytest
import torch

import trl_agents as ta
from trl_agents._jit.compile.native import building, routines, small
from trl_agents._jit.compile.native.wrapper_calls import Operation, Recording

aten = torch.ops.aten

SIDES = (1, 2, 3, 5, 8, 9, 15, 16, 17, 31, 33, 64, 70, 100)


def run(operation):
    """Whether it is one for our routines, which then carry it out."""
    calls = small.with_small_routines(Recording([], [], [operation])).calls
    if calls[0] is operation:
        return False
    building.shipped("small").result()
    for name, words in calls:
        routines.Routine(routines._shipped("small", name), *words)()
    return True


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
