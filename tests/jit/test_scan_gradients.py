"""The backward pass of `scan`, against autograd through a Python loop."""

import pytest
import torch
from torch.nn.functional import linear

import trl_agents as ta
from trl_agents._jit.trace import tracing
from trl_agents._jit.trace.graphs import is_loop


def looped(f, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, slope):
        return 2 * slope


def cell(scan, w, b, h, xs):
    return scan(lambda h, x: (h := torch.tanh(linear(h, w, b) + x), h * x), h, xs)


def backwards(scan, w, b, h, xs):
    return scan(lambda h, x: (torch.tanh(h @ w + x), h.sum() * b), h, xs, reverse=True)


def a_weight_used_twice(scan, w, b, h, xs):
    return scan(lambda h, x: (torch.tanh(h @ w + linear(x, w)), h), h, xs)


def stopped_gradients(scan, w, b, h, xs):
    def step(h, x):
        with torch.no_grad():
            gate = torch.sigmoid(h @ w)
        return torch.tanh(gate * h.detach() + Doubled.apply(b) * h + x @ Doubled.apply(w)), h

    return scan(step, h, xs)


def mixed_carry(scan, w, b, h, xs):
    def step(carry, x):
        h, count, fixed, total = carry
        total = total + h.sum()
        return (torch.tanh(h @ w + x * count + fixed), count + 1, fixed, total), h.argmax()

    (h, _, fixed, total), _ = scan(step, (h, torch.tensor(0), b, torch.tensor(0.0)), xs)
    return h + fixed, total


def nested(scan, w, b, h, xs):
    return scan(lambda h, x: cell(scan, w, b, h, torch.stack([x, -x])), h, xs)


def one_weight_from_another(scan, w, b, h, xs):
    other = w.sin()
    return scan(lambda h, x: (torch.tanh(h @ w + x @ other), h), h, xs)


def with_a_gradient_inside(scan, w, b, h, xs):
    last, ys = cell(scan, w, b, h, xs)
    return torch.autograd.grad(last.sum(), w, create_graph=True)[0], ys


def steep(x):
    """Its derivative is infinite, so a slope of 0 comes out as NaN."""
    return (x - x.detach()).sqrt()


def unused_values(scan, w, b, h, xs):
    return scan(lambda h, x: (torch.tanh(h + b * x), steep(h) + h.log() @ w), h, xs)[:1]


def an_unused_carry(scan, w, b, h, xs):
    def step(carry, x):
        return (torch.tanh(carry[0] @ w + x), steep(carry[0] + carry[1] + x + b)), carry[0]

    (h, _), ys = scan(step, (h, steep(h)), xs)
    return h, ys


def an_unused_last_carry(scan, w, b, h, xs):
    ending_in_zeros = torch.cat([xs, 0 * xs[:1]])
    return scan(lambda h, x: (((h * h + 1) * x.abs()).sqrt(), h @ w), h, ending_in_zeros)[1:]


def carries_that_are_used_in_turns(scan, w, b, h, xs):
    (h, _), _ = scan(lambda c, x: ((torch.tanh(c[1] @ w + x), c[0] * b), x), (h, h.cos()), xs)
    return (h,)


def unused_values_of_an_inner_scan(scan, w, b, h, xs):
    def inner(h, x):
        return scan(lambda h, x: (torch.tanh(h @ w + x), steep(h)), h, torch.stack([x, -x]))

    return scan(inner, h, xs)[:1]


def an_unused_carry_without_a_derivative(scan, w, b, h, xs):
    (h, _), _ = scan(lambda c, x: ((torch.tanh(c[0] @ w + x), c[1]), x), (h, h // 2), xs)
    return (h,)


LOOPS = [cell, backwards, a_weight_used_twice, stopped_gradients, mixed_carry, nested]
LOOPS += [unused_values, an_unused_carry]
IN_PARTS = [an_unused_last_carry, carries_that_are_used_in_turns]
UNROLLED = [one_weight_from_another, with_a_gradient_inside, unused_values_of_an_inner_scan]
UNROLLED += [an_unused_carry_without_a_derivative]


def inputs(length=5, members=()):
    torch.manual_seed(0)
    return [torch.randn(*members, *shape) / 2 for shape in ((3, 3), (3,), (2, 3), (length, 2, 3))]


def with_gradients(function, scan):
    def call(*tensors):
        with torch.enable_grad():
            tensors = [x.detach().requires_grad_() for x in tensors]
            total = sum(x.sin().sum() for x in function(scan, *tensors))
            slopes = torch.autograd.grad(total, tensors, materialize_grads=True)
        return [total.detach(), *slopes]

    return call


@pytest.mark.slow(but=["backwards"])
@pytest.mark.parametrize("function", LOOPS + IN_PARTS + UNROLLED)
def test_gradients_are_those_of_a_python_loop(function):
    found = ta.jit(with_gradients(function, ta.scan), "traced")(*inputs())
    torch.testing.assert_close(found, with_gradients(function, looped)(*inputs()))


@pytest.mark.slow(but=["a_weight_used_twice"])
@pytest.mark.parametrize("function", LOOPS)
def test_the_graph_does_not_grow_with_the_length(function):
    short, long = (
        tracing.trace(with_gradients(function, ta.scan), inputs(length)).module.graph.nodes
        for length in (4, 64)
    )
    assert len(short) == len(long)
    assert sum(map(is_loop, long)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("function", [cell, an_unused_last_carry])
def test_it_compiles_and_vmaps(function):
    many, expected = inputs(members=(2,)), with_gradients(function, looped)
    compiled = ta.jit(with_gradients(function, ta.scan), "compiled")
    together = torch.vmap(ta.jit(with_gradients(function, ta.scan), "traced"))(*many)
    for k in range(2):
        own = [x[k] for x in many]
        torch.testing.assert_close([x[k] for x in together], expected(*own))
        torch.testing.assert_close(compiled(*own), expected(*own))


def test_both_passes_see_the_same_draws():
    def noisy(w):
        with torch.enable_grad():
            w = w.detach().requires_grad_()
            _, ys = ta.scan(lambda c, _: (c, w * torch.rand(3)), torch.zeros(()), length=4)
            return ys.detach().sum(0), torch.autograd.grad(ys.sum(), w)[0]

    torch.testing.assert_close(*ta.jit(noisy, "traced")(torch.ones(3)))


def test_an_eager_step_may_write_into_a_carry_that_the_last_one_multiplied():
    def step(carry, _):
        carry += 1
        return carry, carry * weight

    weight = torch.tensor(1.0, requires_grad=True)
    ta.scan(step, torch.tensor(0.0), length=3)[1].sum().backward()
    assert weight.grad == 1 + 2 + 3
