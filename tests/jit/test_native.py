"""Segments and loops that run without Python, against the same functions in plain torch."""

import functools
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import Future

import pytest
import torch
from torch.profiler import profile

import trl_agents as ta
from trl_agents._base.errors import Notice
from trl_agents._jit.compile import compiling
from trl_agents._jit.compile.native import building, routines
from trl_agents._jit.loops import scanning
from trl_agents._jit.program import Program

assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float, label: str) -> torch.Tensor:
    if x.isnan().any():
        raise ValueError(f"{label} is NaN")
    return x * factor


scaled.register_fake(lambda x, factor, label: torch.empty_like(x))


@pytest.mark.slow
def test_library_calls_with_every_kind_of_argument():
    def function(x, picture, filters, index):
        ordered, order = x.sort(dim=0, descending=True, stable=True)
        return [
            ordered,
            order,
            *x.topk(2),
            (x > 0).cumsum(1, dtype=torch.int32),
            torch.conv2d(picture, filters, stride=2, padding=(1, 0)),
            torch.linalg.solve(x @ x.T + torch.eye(5), x),
            x.double() @ x.double().T,
            torch.addmm(x, x, x.T @ x, beta=0.5, alpha=2),
            x.index_put((index,), x[:3], accumulate=True),
            scaled(x, 3, "x") + torch.tensor([[1.0, 5, 2, 7, 3, 9]]),
        ]

    fast = ta.jit(function, "compiled")
    for _ in range(2):
        given = torch.randn(5, 6), torch.randn(2, 3, 9, 9), torch.randn(4, 3, 3, 3)
        given += (torch.tensor([1, 4, 1]),)
        assert_close(fast(*given), function(*given))
    with pytest.raises(RuntimeError, match="x is NaN"):
        fast(given[0] * torch.nan, *given[1:])


@pytest.mark.slow
def test_products_of_odd_sizes_in_every_layout_and_of_a_factor_that_changes():
    def function(a, b, many):
        def step(weight, _):  # a transposed copy that outlived the change would be seen here
            hidden = (a @ weight.T).tanh()
            weight = weight + hidden.T @ a * 0.01
            return weight, a @ weight.T

        pairs = [(a, b.T), (a.T, a), (a[:, 3:20], b[5:22, 1:]), (many, many.mT), (many.mT, many)]
        return [x @ y for x, y in pairs], ta.scan(step, b, length=2)

    given = torch.randn(19, 37), torch.randn(33, 37), torch.randn(3, 17, 21)
    assert_close(ta.jit(function, "compiled")(*given), ta.jit(function, "eager")(*given))


def nested_step(state):
    def inner(x, row):
        return (x @ state["weight"] + row).tanh(), x.sum()

    def outer(x):
        x, sums = ta.scan(inner, x, torch.arange(3.0))
        return x + sums.mean() * 0.1

    return {
        "x": scanning.repeat(outer, state["x"], state["count"]),
        "count": (state["count"] + 1) % 3,
    }


def nested_state():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(2, 8, 8, generator=generator) for _ in range(2))
    return {"x": x, "weight": weight / 8, "count": torch.tensor([0, 2])}


def test_nested_loops_call_no_python_and_allocate_no_tensor():
    fast, slow = nested_state(), nested_state()
    program = Program(nested_step, fast, "compiled")

    def python_calls(steps):
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        assert program.run(steps) == steps
        sys.setprofile(None)
        return len(events)

    for _ in range(5):  # new code is checked in its first calls
        program.once()
    program.run(1)  # Python caches a few things in a first call
    assert python_calls(1) == python_calls(19)
    with profile(profile_memory=True) as profiled:
        program.run(4)
    assert not list(profiled.events())
    eager = Program(nested_step, slow, "eager")
    for _ in range(30):
        eager.once()
    assert_close(fast, slow)


@pytest.mark.slow
def test_members_of_a_vmap_whose_loops_differ_in_length():
    state = nested_state()
    found = ta.jit(torch.vmap(ta.jit(nested_step)), "compiled")(state)
    for member in range(2):
        alone = ta.jit(nested_step, "eager")({name: x[member] for name, x in state.items()})
        assert_close(found["x"][member], alone["x"])


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_gets_through_to_a_loop_that_would_run_for_hours():
    def counting(x, count):
        return scanning.repeat(lambda x: x.sin() + 1, x, count)

    fast = ta.jit(counting, "compiled")
    fast(torch.zeros(3), torch.tensor(1))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        fast(torch.zeros(3), torch.tensor(10**12))
    signal.signal(signal.SIGINT, before)
    assert fast(torch.zeros(3), torch.tensor(1)).tolist() == [1, 1, 1]


def test_an_index_out_of_range_is_an_error_and_no_crash():
    fast = ta.jit(lambda table, index: table[index] * 2, "compiled")
    fast(torch.ones(4), torch.tensor([1, 2]))  # which is checked, by the graph
    with pytest.raises(RuntimeError, match="out of bounds"):
        fast(torch.ones(4), torch.tensor([1, 9]))


def test_where_loops_cant_be_built_they_run_in_python_and_that_is_said_once(monkeypatch):
    monkeypatch.setattr(compiling, "has_native_loops", lambda device: False)
    compiling._say_once.cache_clear()

    def function(x):
        return ta.scan(lambda carry, row: (carry * 0.5 + row, carry), x[0] + 1, x)

    x = torch.randn(4, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(ta.jit(function, "compiled")(x), function(x))
    notices = [str(warning.message) for warning in caught if warning.category is Notice]
    assert notices == ["Loops will run in Python, which is slower: this system can't build them."]


def test_if_inductor_fails_in_two_ways_the_first_is_named_too(monkeypatch):
    errors = iter([ValueError("the cause"), ValueError("its consequence")])

    def failing(module):
        raise next(errors)

    monkeypatch.setattr(compiling, "tuned_for_cpu", failing)
    with pytest.raises(ta.InputError, match=r"its consequence.*the cause"):
        ta.jit(lambda x: x.tan() * 7.125, "compiled")(torch.ones(2))


def test_a_build_that_was_interrupted_is_tried_again(monkeypatch):
    (interrupted := Future()).set_exception(RuntimeError("the compiler was killed"))
    monkeypatch.setitem(building._SHIPPED, "loops", interrupted)
    assert isinstance(compiling.copies(native=True), routines.Copies)
