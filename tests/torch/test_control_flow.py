"""Torch's own control flow operators, in a module that draws from a key or is traced."""

import pytest
import torch
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows

import trl_agents as ta
from trl_agents._base.errors import InputError, Notice
from trl_agents._torch.randomness import KeyedRandomness

from helpers import KEY

X = torch.arange(1.0, 7.0).reshape(2, 3)


def by_scan(x):
    def step(carry, row):
        total = carry["total"] + row
        return {"total": total}, total.clone()

    carry, totals = scan(step, {"total": torch.zeros(2)}, x.T, reverse=True)
    return totals.T * carry["total"][:, None]


def by_associative_scan(x):
    return associative_scan(torch.mul, x, 1, combine_mode="generic")


def by_cond(x):
    return torch.cond(x.sum() < 0, lambda x: (-x).sqrt(), lambda x: x * x, (x,))


def by_while_loop(x):
    return torch.while_loop(lambda n, _: n < 3, lambda n, x: (n + 1, 2 * x), (torch.tensor(0), x))[
        1
    ]


LOOPS = {
    by_scan: lambda x: x.flip(1).cumsum(1).flip(1) * x.sum(1, keepdim=True),
    by_associative_scan: lambda x: x.cumprod(1),
    lambda x: map_rows(lambda row, k: row.sum() * k, x, x[0]): lambda x: x.sum(1)[:, None] * x[0],
}
BY_VALUE = {by_cond: lambda x: x * x, by_while_loop: lambda x: 8 * x}


def with_gradient(function):
    def call(x, key):
        with torch.enable_grad(), KeyedRandomness(key):
            y = function(x := x.detach().requires_grad_())
            return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]

    return call


@pytest.mark.parametrize("backend", ["eager", "traced"])
@pytest.mark.parametrize(("function", "formula"), LOOPS.items())
def test_loops_of_a_known_length_give_values_and_gradients(function, formula, backend):
    found = ta.jit(with_gradient(function), backend)(X, KEY)
    torch.testing.assert_close(found, with_gradient(formula)(X, KEY))
    torch.testing.assert_close(ta.jit(function, "traced")(X), formula(X))


@pytest.mark.parametrize(("function", "formula"), BY_VALUE.items())
def test_what_depends_on_a_value_runs_eagerly_and_says_so(function, formula):
    name = function.__name__.replace("by_", "torch.")
    with pytest.warns(Notice, match=f"{name} depends on a tensor's value"):
        found = ta.jit(with_gradient(function))(X, KEY)
    torch.testing.assert_close(found, with_gradient(formula)(X, KEY))


def test_each_step_of_a_scan_draws_anew_from_the_key():
    def noise(key):
        with KeyedRandomness(key):
            return scan(lambda x, _: (x + 1, torch.rand(())), torch.zeros(()), X[0])[1]

    expected = torch.stack([ta.random.uniform(ta.random.fold_in(KEY, n)) for n in range(3)])
    assert torch.equal(noise(KEY), expected)
    assert torch.equal(ta.jit(noise, "traced")(KEY), expected)


def test_another_operator_is_named_and_torch_is_left_as_it_was():
    before = torch.compile, torch._ops.HigherOrderOperator.__call__
    hinted = torch._higher_order_ops.hints_wrapper
    with pytest.raises(InputError, match="operator hints_wrapper isn't supported"):
        ta.jit(with_gradient(lambda x: hinted(torch.sin, (x,), {}, hints={})), "traced")(X, KEY)
    assert before == (torch.compile, torch._ops.HigherOrderOperator.__call__)
