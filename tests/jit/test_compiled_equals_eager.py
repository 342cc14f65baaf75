"""Inputs on which traced or compiled code could differ from eager torch."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from tensordict import NonTensorStack, TensorDict
from torch.distributions import Normal
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import trl_agents as ta
from trl_agents._base.errors import InputError, Notice, RunError

from helpers import BACKENDS, rolling_agent

ORDER = torch.tensor([1, 2, 3, 4, 5, 0])
graphs = pytest.mark.parametrize("backend", ["traced", "compiled"])


def as_eager_or_refused(function, *args, cause):
    """`auto` gives what the function does, and says why. The other backends refuse."""
    for backend in ("traced", "compiled"):
        with pytest.raises(InputError, match=cause):
            ta.jit(function, backend)(*args)
    with pytest.warns(Notice, match=f"{cause}.*Using the eager backend"):
        return ta.jit(function)(*args)


@graphs
def test_a_carry_is_read_before_it_is_overwritten(backend):
    def body(carry, _):
        shifted, rolled, moved, doubled, large, (left, right) = carry
        shifted[1:] = shifted[:-1].clone()
        moved = moved.index_put((ORDER,), moved)
        doubled = doubled.index_put((doubled.argsort(descending=True),), doubled.flip(0) * 2)
        return (shifted, rolled.roll(1), moved, doubled, large.roll(1), (right + 1, left)), None

    six, many = torch.arange(6), torch.arange(60_000.0).view(3, -1)
    first = six, six.view(2, 3), six, six, many, (many, -many)
    found = ta.jit(lambda carry: ta.scan(body, carry, length=1)[0], backend)(first)
    assert found[0].tolist() == [0, 0, 1, 2, 3, 4]
    assert found[1].flatten().tolist() == found[2].tolist() == [5, 0, 1, 2, 3, 4]
    assert_close(found[3:], (six * 2, many.roll(1), (1 - many, many)))


@pytest.mark.slow
def test_one_index_or_value_from_the_table_is_read_before_the_write():
    def function(table):
        first, second = table + 1, table * 1
        first[:, first[0, :1] % 3] = 7
        second[:, table[1, :2]] = second[0, 0] + 3
        return first, second

    table = torch.tensor([[-1, 2, 1], [0, 2, 1], [1, 1, 1]])
    assert_close(ta.jit(function, "compiled")(table), function(table))


@pytest.mark.slow
def test_a_stage_rolls_its_state_in_a_run():
    run = ta.train(rolling_agent(), "pure/CartPole-v1", steps=17, warmup=10, batch_size=4)
    updates = int(run.state["counters", "updates"])
    assert run.backend == "compiled"
    assert updates % 6
    assert_close(run.state["stages", "rolled"], torch.arange(6.0).view(2, 3).roll(updates))


@pytest.mark.slow(but=["traced"])
@graphs
def test_results_share_memory_just_where_eager_ones_do(backend):
    def function(x):
        twice = x * 2
        own = x.clone(), torch.tensor([1.0, 2.0]), torch.zeros_like(x), torch.zeros_like(x), x * 2
        return *own, x, x[1:], twice, twice[:1], ta.scan(lambda c, _: (c, None), x, length=2)[0]

    def after_writes(function):
        results = function(x := torch.arange(3.0))
        for k, result in enumerate(results):
            result += 10**k
        return x, results

    fast = ta.jit(function, backend)
    for _ in range(2):
        assert_close(after_writes(fast), after_writes(ta.jit(function, "eager")), rtol=0, atol=0)


def test_results_of_a_mapped_function_and_of_a_scan_are_the_callers_own():
    x = torch.zeros(2, 3)
    torch.vmap(ta.jit(torch.clone))(x).add_(1)
    ta.scan(lambda carry, _: (carry.clone(), None), x, length=2)[0].add_(1)
    assert not x.any()


@pytest.mark.slow(but=["traced"])
@graphs
def test_captured_tensors_are_never_stale(backend):
    plain, layer = torch.arange(6.0).view(2, 3), torch.nn.Linear(3, 3)
    layouts = [plain, plain.clone().T, plain.clone()[:, ::2], torch.ones(1).expand(4)]

    def function(module, x):
        return module(x), [y * x[0] for y in layouts]

    fast, x = ta.jit(function, backend), torch.ones(3)
    for _ in range(3):
        assert_close(fast(layer, x), function(layer, x))
        for tensor in (*layouts[:3], layouts[3][0]):
            tensor.data.mul_(2)
        vector_to_parameters(parameters_to_vector(layer.parameters()) + 1, layer.parameters())
    assert_close(fast(layer.double(), x.double()), function(layer, x.double()))


@pytest.mark.slow(but=["True"])
@pytest.mark.parametrize("turned", [False, True])
def test_a_run_sees_a_captured_tensor_that_a_callback_changes(turned):
    def history(backend):
        table = torch.ones(3, 2).T if turned else torch.ones(2, 3)
        changes = iter([lambda: table.mul_(2), lambda: setattr(table, "data", table + 1)])

        def callback(rows):
            next(changes, lambda: None)()

        agent = rolling_agent(lambda x: x + table)
        settings = {"steps": 40, "warmup": 2, "batch_size": 4, "log_every": 10}
        run = ta.train(agent, "pure/CartPole-v1", callback=callback, backend=backend, **settings)
        return run.state["stages", "rolled"]

    assert_close(history("traced"), history("eager"))


CUSTOM = """
import sys, torch, trl_agents as ta
kind = getattr(torch, sys.argv[1])

@torch.library.custom_op("tests::half_more", mutates_args=())
def half_more(x: torch.Tensor) -> torch.Tensor:
    return (x + 0.5).to(kind)

half_more.register_fake(lambda x: x.new_empty(x.shape, dtype=kind))
print(ta.jit(lambda x: half_more(x).double(), "compiled")(torch.arange(2.0)).tolist())
"""


@pytest.mark.slow
def test_an_operator_whose_result_changes_its_type_is_compiled_again():
    for kind, expected in [("int64", "[0.0, 1.0]"), ("float32", "[0.5, 1.5]")]:
        command = [sys.executable, "-W", "error::UserWarning:trl_agents", "-c", CUSTOM, kind]
        assert subprocess.check_output(command, text=True).strip() == expected


@torch.library.custom_op("tests::in_memory_order", mutates_args=())
def in_memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


in_memory_order.register_fake(lambda x: x.new_empty(x.numel()))


@graphs
def test_an_operator_gets_the_layout_that_it_was_given(backend):
    def function(x):
        return ta.scan(lambda c, _: (c, in_memory_order(c.T.contiguous() + 1)), x, length=1)[1]

    found = ta.jit(function, backend)(torch.arange(6.0).view(2, 3))
    assert found.tolist() == [[1, 4, 2, 5, 3, 6]]


REFUSALS = [
    lambda x, i: F.one_hot(i, 3),
    lambda x, i: x.index_select(0, i),
    lambda x, i: x.index_add(0, i, x[:2]),
    lambda x, i: x.index_copy(0, i, x[:2]),
    lambda x, i: x.gather(0, i[:, None]),
    lambda x, i: x.scatter(0, i[:, None], 1.0),
    lambda x, i: x.scatter_add(0, i[:, None], x),
    lambda x, i: F.embedding(i, x),
    lambda x, i: F.cross_entropy(x[:2], i),
    lambda x, i: torch.div(i, (i + 1) * (i - 3), rounding_mode="trunc"),
    lambda x, i: i // ((i + 1) * (i - 3)),
    lambda x, i: i % ((i + 1) * (i - 3)).prod(),
    lambda x, i: i.fmod((i + 1) * (i - 3)),
    lambda x, i: torch.linalg.cholesky(torch.diag((i + 1.0) * (3 - i))),
]


@graphs
def test_bad_indices_and_a_division_by_zero_are_errors(backend):
    fast = ta.jit(lambda x, rows: [f(x, i) for f, i in zip(REFUSALS, rows, strict=True)], backend)
    x, good = torch.randn(3, 3), [torch.tensor([2, 0])] * len(REFUSALS)
    assert_close(fast(x, good), [f(x, good[0]) for f in REFUSALS])  # now the code is trusted
    for k, function in enumerate(REFUSALS):
        for bad in (torch.tensor([2, -1]), torch.tensor([3, 0])):
            with pytest.raises((RuntimeError, IndexError)):
                function(x, bad)
            with pytest.raises((RuntimeError, IndexError)):
                fast(x, [*good[:k], bad, *good[k + 1 :]])


IN_PARALLEL = """
import torch, trl_agents as ta
torch.set_num_threads(2)
fast = ta.jit(lambda x, i: (x[i] * 2, x[i.T].sum(0), x[i[0, :3]].sum()), "compiled")
index = torch.zeros(300, 1_000, dtype=torch.int64)
fast(torch.ones(10), index)
index[-1, -1] = 10
try:
    fast(torch.ones(10), index)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_bad_index_on_several_threads_is_an_error_too():
    command = [sys.executable, "-W", "error::UserWarning:trl_agents", "-c", IN_PARALLEL]
    assert "index out of bounds" in subprocess.check_output(command, text=True)


class Corridor(ta.Env):
    """Reads beyond its table in step 51 of an episode."""

    observation_space, action_space = Box(0, 100, (4,)), Discrete(2)

    def reset(self, key):
        return torch.tensor(0), torch.zeros(4)

    def step(self, place, action, key):
        seen = torch.arange(50.0)[place].expand(4)  # the bad index
        return place + 1, seen, 1.0, False


@pytest.mark.slow(but=["eager"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_index_in_an_environment_is_reported_with_its_step_and_line(backend):
    agent = ta.dqn(Corridor(), hidden=(8,))
    with pytest.raises(RunError, match=r"Corridor.step .*py:\d+ .*the bad index.* at step 51\b"):
        ta.train(agent, Corridor(), steps=100, seeds=2, backend=backend)


class History(ta.Env):
    observation_space, action_space, max_episode_steps = Box(0, 9, (4,)), Discrete(2), 6

    def reset(self, key):
        return torch.zeros(4), torch.zeros(4)

    def step(self, state, action, key):
        after = state.clone()
        after[1:] = state[:-1]
        after[-4] += 1
        return after, after, after[-1], False


@pytest.mark.slow
def test_open_slices_compile():
    def shifted(x):
        y = x.clone()
        y[1:], y[:-3] = x[:-1], 0
        y[x > 6] = -1
        return y

    x = torch.arange(8.0).view(2, 4)
    assert_close(torch.vmap(ta.jit(shifted))(x), torch.stack(list(map(shifted, x))))
    run = ta.train(ta.dqn(History(), hidden=(8,)), History(), steps=12)
    assert run.backend == "compiled"
    assert ta.evaluate(run.agent, run.state, History(), episodes=1).mean() == 1 + 2 + 3


def test_a_write_into_a_captured_tensor_or_an_argument_is_not_lost():
    total = torch.zeros(())

    def body(carry, row):
        total.add_(row)
        return carry + total, None

    def function(x):
        return ta.scan(body, x[0], x)[0]

    x = torch.tensor([1.0, 2.0])
    assert (as_eager_or_refused(function, x, cause="'total' is hidden state"), total) == (5, 3)
    assert (function(x), total) == (11, 6)
    as_eager_or_refused(lambda x: x[1:].zero_(), x, cause="write into its argument")
    assert x.tolist() == [1, 0]

    def windows(x):
        (copy := x.clone()).unfold(0, 1, 2).add_(1)
        return copy

    assert as_eager_or_refused(windows, torch.ones(3), cause="unfold").tolist() == [2, 1, 2]
    zeros = as_eager_or_refused(lambda x: x.sum().expand(3).zero_() + 0, x, cause="expand")
    assert not zeros.any()


def test_strides_and_objects_are_as_eager_or_refused():
    x = torch.arange(6.0).view(2, 3)
    found = as_eager_or_refused(
        lambda x: x.T.contiguous().as_strided((2, 2), (1, 1)), x, cause="as_strided"
    )
    assert found.tolist() == [[0, 3], [3, 1]]
    assert_close(as_eager_or_refused(lambda x: Normal(x, 1), x, cause="a Normal").mean, x)
    with pytest.raises(InputError, match="can't return a Normal"):
        ta.scan(lambda carry, row: (carry, Normal(row, 1)), 0, x)


@graphs
def test_integers_wrap_around(backend):
    def function(small, large):
        counted = torch.arange(4) * 6364136223846793005
        rests = (counted + 5) % 1000, (large * 4 + 1) % 1000
        return (
            small @ small.T,
            small[:1] @ small.T,
            *rests,
            small.clamp(-2, 30),
            small.sign().amax(0),
        )

    given = torch.full((5, 2), 20, dtype=torch.uint8), torch.tensor([2**62 + 77, -(2**63)])
    found = ta.jit(function, backend)(*given)
    assert_close(found, function(*given))
    assert found[0][0, 0] == 32


def test_reductions_of_narrow_integers():
    def function(tables):
        return [
            (x.amin(1), x.amax(1), *x.min(1), *x.max(1), x.all(1), x.prod(1, dtype=x.dtype))
            for x in tables
        ]

    numbers = torch.randint(2, 9, (3, 16))
    tables = [numbers.byte(), numbers.short(), -numbers.char(), -numbers.short(), numbers > 2]
    assert_close(ta.jit(function, "compiled")(tables), function(tables))


@pytest.mark.slow
def test_flags_that_are_known_beforehand_can_be_compared():
    def function(x):
        one, places = torch.ones(()), torch.arange(4)
        pairs = [(places < 2, places % 2 == 0), (-one < 0, one < 0), (x > 0, x > 1)]
        compared = [(a == b, a != b, a < b, a <= b, a > b, a >= b) for a, b in pairs]
        return -one % 3, -one // 3, compared

    x = torch.arange(20.0) % 3
    torch.testing.assert_close(ta.jit(function, "compiled")(x), function(x))


@pytest.mark.slow
def test_the_largest_of_a_few_flags():
    def function(x):
        found = (x.index_fill(0, x[:1, 0].long() % 5, 1) + 1 == 1).amax(-1)
        return found[:2].long(), found

    x = torch.eye(5, 4) - 1
    assert_close(ta.jit(function, "compiled")(x), function(x))


def test_adding_into_flags_compiles():
    def function(flags, index):
        return flags.index_add(0, index, ~flags), flags.index_put((index,), flags.flip(1), True)

    given = torch.rand(3, 32) < 0.2, torch.tensor([0, 0, 2])
    assert_close(ta.jit(function, "compiled")(*given), function(*given))


@pytest.mark.slow(but=["traced"])
@graphs
def test_a_tensordicts_text_is_kept(backend):
    def function(data):
        return data.copy().update({"x": data["x"] + len(data["task"]), "by": "us"})

    fast = ta.jit(function, backend)
    for task in ("walk", "run"):
        found = fast(TensorDict(x=torch.zeros(2), task=task, batch_size=[2]))
        assert (found["task"], found["by"], found["x"][0]) == (task, "us", len(task))


def test_text_for_each_row_may_be_ignored_but_is_not_dropped():
    data = TensorDict(x=torch.zeros(2), name=NonTensorStack("a", "b"), batch_size=[2])
    assert ta.jit(lambda data: data["x"] + 1, "traced")(data).tolist() == [1, 1]
    for function in (lambda data: data, lambda data: {"name": list(data["name"])}):
        assert as_eager_or_refused(function, data, cause="nor one text")["name"] == ["a", "b"]


@graphs
def test_draws_from_torchs_generator_are_the_eager_ones(backend):
    def function(x):
        torch.rand(3)
        return x + torch.rand(2), torch.randn(2)

    results = []
    for call in (function, ta.jit(function, backend)):
        torch.manual_seed(0)
        results.append([call(torch.zeros(2)) for _ in range(2)])
    assert_close(*results)
