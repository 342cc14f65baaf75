"""`scan` against a Python loop."""

import dataclasses
import io
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import trl_agents as ta
from trl_agents._jit.loops import scanning
from trl_agents._torch import tables, tree
from trl_agents._torch.randomness import KeyedRandomness

from helpers import BACKENDS, KEY

ON_EVERY_BACKEND = pytest.mark.parametrize("backend", [None, *BACKENDS])


def by_loop(f, carry, xs=None, length=None):
    ys = []
    for index in range(length or len(xs)):
        carry, y = f(carry, None if xs is None else xs[index])
        ys.append(y)
    return carry, torch.stack(ys)


def on(backend, function):
    return ta.jit(function, backend) if backend else function


def nested(scan, weight, start, xs):
    """The inner body closes over a tensor from outside both loops, and one of the outer loop."""
    scale = weight * 2

    def outer(carry, row):
        inner = scan(lambda c, x: ((c * scale + x).tanh() + row.sum(), c), carry["a"], row)
        return {"b": carry["a"], "same": carry["same"], "a": inner[0] + carry["b"]}, inner[1]

    last, ys = scan(outer, {"a": start, "b": start, "same": weight}, xs)
    return last["a"] + start, last["b"], last["same"], ys


@pytest.mark.slow(but=["eager"])
@ON_EVERY_BACKEND
def test_scans_nest_close_over_tensors_and_vmap(backend):
    inputs = torch.randn(5, 3), torch.randn(5, 3), torch.randn(5, 4, 2, 3)
    before = [x.clone() for x in inputs]
    rows = [nested(by_loop, *row) for row in zip(*inputs, strict=True)]
    expected = tuple(map(torch.stack, zip(*rows, strict=True)))

    def function(*row):
        return nested(ta.scan, *row)

    torch.testing.assert_close(on(backend, function)(*(x[0] for x in inputs)), rows[0])
    torch.testing.assert_close(on(backend, torch.vmap(function))(*inputs), expected)
    torch.testing.assert_close(torch.vmap(on(backend, function))(*inputs), expected)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 1)])
@pytest.mark.parametrize("backend", [None, "traced"])
def test_vmap_over_only_some_inputs(axes, backend):
    shapes = (3,), (3,), (4, 2, 3)
    inputs = [
        torch.randn(shape) if axis is None else torch.randn(5, *shape).movedim(0, axis)
        for shape, axis in zip(shapes, axes, strict=True)
    ]
    found = on(backend, torch.vmap(lambda *row: nested(ta.scan, *row), axes))(*inputs)
    torch.testing.assert_close(found, torch.vmap(lambda *row: nested(by_loop, *row), axes)(*inputs))


@pytest.mark.parametrize("backend", [None, "traced"])
def test_a_vmap_inside_a_scan_inside_a_vmap(backend):
    def function(scan, weights, start):
        return scan(lambda c, _: (torch.vmap(torch.mul)(weights, c) + 1, c), start, length=3)

    inputs = torch.randn(4, 4, 2), torch.randn(4, 4, 2)
    found = on(backend, torch.vmap(lambda *row: function(ta.scan, *row)))(*inputs)
    torch.testing.assert_close(found, torch.vmap(lambda *row: function(by_loop, *row))(*inputs))


@dataclasses.dataclass(frozen=True)
class Body:
    place: torch.Tensor
    name: str = "ball"


class Pair(NamedTuple):
    body: Body
    count: int


@pytest.mark.parametrize("backend", [None, "eager", "traced"])
def test_any_nest_numbers_and_reverse(backend):
    def step(carry, row):
        pair, total = carry
        assert row.batch_size == (2,)
        moved = Pair(Body(pair.body.place + row["x"]), pair.count + 1)
        return (moved, total + 0.5), TensorDict(place=moved.body.place, batch_size=[2])

    xs = TensorDict(x=torch.arange(6.0).reshape(3, 2), batch_size=[3, 2])
    run = on(
        backend, lambda xs: ta.scan(step, (Pair(Body(torch.zeros(2)), 0), 0), xs, reverse=True)
    )
    (pair, total), ys = run(xs)
    assert (pair.body.place.tolist(), pair.body.name, pair.count, total) == ([6, 9], "ball", 3, 1.5)
    assert (ys.batch_size, ys["place"].tolist()) == ((3, 2), [[6, 9], [6, 8], [4, 5]])


@pytest.mark.parametrize("backend", [None, "eager", "traced"])
def test_no_steps(backend):
    carry, ys = on(backend, lambda x: ta.scan(lambda c, _: (c + 1, c), x, length=0))(torch.ones(2))
    assert (carry.tolist(), ys.shape) == ([1, 1], (0, 2))


def test_gradients_pass_through():
    weight, xs = torch.tensor(0.5, requires_grad=True), torch.randn(4)

    def total(scan, weight):
        return scan(lambda c, x: (c * weight + x, c), torch.ones(()), xs)[0]

    (expected,) = torch.autograd.grad(total(by_loop, weight), weight)
    assert torch.autograd.grad(total(ta.scan, weight), weight)[0] == expected
    slope = torch.func.grad(lambda weight: total(ta.scan, weight))
    torch.testing.assert_close(slope(weight.detach()), expected)
    torch.testing.assert_close(ta.jit(slope, "traced")(weight.detach()), expected)
    forward = torch.func.jacfwd(lambda weight: total(ta.scan, weight))
    torch.testing.assert_close(forward(weight.detach()), expected)


def test_a_body_that_branches_runs_in_python_and_is_named_under_jit():
    def collatz(start):
        return ta.scan(lambda n, _: (3 * n + 1 if n % 2 else n // 2, n), start, length=4)[1]

    assert collatz(torch.tensor(3)).tolist() == [3, 10, 5, 16]
    with pytest.raises(ta.InputError, match=r"test_scan\.py:\d+ .*if n % 2"):
        ta.jit(collatz, "traced")(torch.tensor(3))


@pytest.mark.parametrize(
    ("function", "remedy"), [(lambda x: x if x[0] else -x, "torch.where"), (torch.unique, "a mask")]
)
def test_what_cannot_be_traced_gets_a_remedy(function, remedy):
    with pytest.raises(ta.InputError, match=remedy):
        ta.jit(function, "traced")(torch.arange(3))


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize(
    ("f", "more", "message"),
    [
        (lambda c, x: (c, x), {}, "got neither"),
        (lambda c, x: (c, x), {"xs": torch.ones(3), "length": 2}, r"disagree: \[2, 3\]"),
        (lambda c, x: (c, x), {"length": 1.5}, "whole number"),
        (lambda c, x: c, {"length": 2}, r"\(carry, y\)"),
        (lambda c, x: ({"a": c["a"][0]}, x), {"length": 2}, r"shape at 'a'.* \[2\] to \[\]"),
        (lambda c, x: ({"a": c["a"].long()}, x), {"length": 2}, "type at 'a'"),
        (lambda c, x: (c | {"b": c["a"]}, x), {"length": 2}, "structure at 'b'"),
    ],
)
def test_mistakes_are_named(f, more, message, backend):
    with pytest.raises(ta.InputError, match=message):
        on(backend, lambda carry: ta.scan(f, carry, **more))({"a": torch.ones(2)})


def fill(table, index):
    return tables.put(table, (index[None],), index[None] + 1.0), None


@pytest.mark.slow(but=["None"])
@ON_EVERY_BACKEND
def test_rows_are_written_in_place(backend):
    table, indices = torch.zeros(100_000), torch.arange(50)
    run = on(backend, lambda table: ta.scan(fill, table, indices)[0])
    run(table)
    with torch.profiler.profile(profile_memory=True) as profile:
        filled = run(table)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert table.nbytes <= allocated < 2 * table.nbytes  # the result, and no more
    torch.save(filled, file := io.BytesIO())
    filled = torch.load(io.BytesIO(file.getvalue()))
    assert (filled[:51].tolist(), table.any()) == ([*range(1, 51), 0], False)


@pytest.mark.slow(but=["traced"])
@ON_EVERY_BACKEND
def test_a_table_that_is_read_after_a_write_is_as_it_was(backend):
    def step(tables_, index):
        undone, viewed, shifted = tables_
        view = viewed[1:]
        undone = torch.where(index % 3 == 2, undone, fill(undone, index)[0])
        viewed = fill(viewed, index)[0]
        shifted = tables.put(shifted, (torch.arange(1, 7),), shifted[torch.arange(6)] + 1)
        return (undone, viewed, shifted), torch.cat([view, tables_[2]])

    start, indices = tuple(torch.zeros(3, 7)), torch.arange(7)
    found = on(backend, lambda start: ta.scan(step, start, indices))(start)
    torch.testing.assert_close(found, by_loop(step, start, indices))


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_each_member_repeats_as_often_as_it_is_due(backend):
    def double(x, count):
        return scanning.repeat(lambda x: x * 2, x, count)

    assert ta.jit(double, backend)(torch.ones(()), torch.tensor(3)) == 8
    found = ta.jit(torch.vmap(double), backend)(torch.ones(4, 1), torch.tensor([2, 0, 3, 1]))
    assert found.flatten().tolist() == [4, 1, 8, 2]


def test_jit_traces_the_tensors_in_a_dataclass():
    move = ta.jit(lambda body: Body(body.place + 1, body.name), "traced")
    assert [move(Body(torch.tensor(x))).place for x in (1.0, 2.0)] == [2, 3]
    assert tree.flatten(Body(3))[1].children is None


@pytest.mark.parametrize(
    "index",
    [
        lambda i, j: i,
        lambda i, j: (i, j),
        lambda i, j: (slice(None), j),
        lambda i, j: (i, ..., j),
        lambda i, j: (None, 1, slice(1, 3), j),
    ],
)
def test_one_integer_tensor_is_an_index_that_can_be_traced(index):
    def read_and_write(table, i, j):
        copy = table.clone()
        copy[index(i, j)] = -table[index(i, j)]
        copy[index(i, j)] += 1
        return copy, table[index(i, j)], table[i, torch.arange(2)]

    inputs = torch.randn(3, 4, 5), torch.tensor(2), torch.tensor(-2)
    torch.testing.assert_close(ta.jit(read_and_write, "traced")(*inputs), read_and_write(*inputs))


def write_through(table, i):
    table = table.clone()
    table[i][0] = 5.0
    return table


def read_late(table, i):
    table = table.clone()
    row = table[i]
    table += 1
    return row * 2


@pytest.mark.parametrize("function", [write_through, read_late])
def test_code_that_needs_an_indexed_row_to_be_a_view_is_not_traced(function):
    with pytest.raises(ta.InputError, match=r"table\[index\]"):
        ta.jit(function, "traced")(torch.zeros(2, 2), torch.tensor(1))


def tangle(seed):
    """A body that swaps, views and writes its three tables at random."""
    chance, row = random.Random(seed), torch.tensor([seed % 3])
    operations = [
        lambda a, b: (a + b) % 97,
        lambda a, b: a.t(),
        lambda a, b: a * 1,
        lambda a, b: a[0].expand(3, 3),
        lambda a, b: a.index_put((row,), b[1]),
        lambda a, b: a.index_put((b[0, :1].long() % 3,), b[2] + 1),
        lambda a, b: a.select_scatter(b[0], 0, 1),
    ]
    count = chance.randint(1, 5)
    steps = [(chance.choice(operations), *chance.choices(range(4 + k), k=2)) for k in range(count)]
    picks = chance.choices(range(4 + count), range(1, 5 + count), k=5)

    def body(carry, x):
        values = [*carry, x]
        for operation, a, b in steps:
            values.append(operation(values[a], values[b]))
        return tuple(values[k] for k in picks[:3]), torch.stack([values[k] for k in picks[3:]])

    return body


@pytest.mark.slow(but=["traced"])
@pytest.mark.parametrize("backend", ["traced", "compiled"])
def test_buffers_are_reused_only_where_nothing_needs_them(backend):
    def passed_on(carry, x):
        return (carry[1], carry[0].index_put((torch.tensor([1]),), x[0]), x), carry[2]

    bodies = [passed_on, *map(tangle, range(24))]

    def together(carries, x):
        return tuple(zip(*(f(c, x) for f, c in zip(bodies, carries, strict=True)), strict=True))

    starts = tuple(tuple(torch.randint(90, (3, 3, 3)).float()) for _ in bodies)
    xs = torch.randint(90, (3, 3, 3)).float()
    found = ta.jit(lambda starts: ta.scan(together, starts, xs), backend)(starts)
    for body, start, *results in zip(bodies, starts, *found, strict=True):
        torch.testing.assert_close(tuple(results), by_loop(body, start, xs))


def test_torchs_draws_come_from_the_key_around_a_scan():
    def walk(key):
        with KeyedRandomness(key):
            return ta.scan(lambda c, _: (c, torch.randn(2)), torch.zeros(()), length=3)[1]

    steps = walk(KEY)
    assert len(steps.unique()) == 6
    for backend in ("eager", "traced"):
        torch.testing.assert_close(ta.jit(walk, backend)(KEY), steps)
    assert not torch.isin(walk(ta.random.key(1)), steps).any()


def test_unkeyed_draws_differ_between_scans_and_rows():
    def draw(x):
        return ta.scan(lambda c, _: (c + torch.randn(()), None), torch.zeros(()), length=2)[0] + x

    assert (
        len(set(ta.jit(lambda x: torch.stack([draw(x), draw(x)]), "traced")(KEY * 0).tolist())) == 2
    )
    assert len(torch.vmap(draw, randomness="different")(torch.zeros(3)).unique()) == 3


@pytest.mark.parametrize("backend", [None, "eager"])
def test_arrays_numbers_and_changes_in_place(backend):
    def add(total, x):
        total += x
        return total, total

    start = torch.zeros((), dtype=torch.float64)
    assert on(backend, lambda x: ta.scan(add, x, np.arange(3.0)))(start)[1].tolist() == [0, 1, 3]
    assert start == 0
    assert on(backend, lambda x: ta.scan(lambda c, _: (c + x, c), 0.1, length=1)[0])(start) == 0.1
    with pytest.raises(ta.InputError, match="must keep its type"):
        ta.scan(lambda c, _: (c.long(), c), 0.5, length=1)
