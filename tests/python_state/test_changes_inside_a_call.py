"""What a function changes in Python doesn't freeze in its trace."""

import collections
import dataclasses
import functools
import itertools
import queue
import random
import sys
import threading
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from numpy.random import default_rng as make_generator
from torch import nn

import trl_agents as ta
from trl_agents._base.errors import Notice

X = torch.tensor([1.0, 2.0])
CALLS = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 0


class Own(nn.Module):
    """Holds what it is given, and runs `body`."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.body(self, x)


def own(body, **attributes):
    return lambda: Own(body, **{name: make() for name, make in attributes.items()})


def count(self, x):
    self.n += 1
    return x * self.n


def count_in_item(self, x):
    self.items[0] += 1
    return x * float(self.items[0])


def count_in_tensor(self, x):
    self.n.add_(1)
    return x * self.n


def count_in_slot(self, x):
    return count(self.part, x)


def count_in_global(self, x):
    global CALLS
    CALLS += 1
    return x * CALLS


def count_in_cell():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    return function


def count_in_class():
    class Counted:
        n = 0

        def __call__(self, x):
            return count(type(self), x)

    return Counted()


def count_in_buffer():
    def body(self, x):
        self.total = self.total + x
        return self.total

    module = Own(body)
    module.register_buffer("total", torch.zeros(2))
    return module


def append(self, x):
    self.seen.append(1.0)
    return x * len(self.seen)


def first_call_differs(self, x):
    result, self.started = (x if self.started else -x), True
    return result


def keep_first(self, x):
    if self.first is None:
        self.first = x.clone()
    return x - self.first


def filled_queue():
    numbers = queue.Queue()
    list(map(numbers.put, range(9)))
    return numbers


def thread_count():
    local = threading.local()
    local.n = 0
    return functools.partial(count, local)


def scheduled():
    optimizer = torch.optim.SGD([nn.Parameter(X.clone())], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    return lambda x: scheduler.step() or x * scheduler.get_last_lr()[0]


def in_a_scan(make):
    def made():
        body = make()
        return lambda x: ta.scan(lambda carry, _: (body(carry), None), x, length=2)[0]

    return made


IMPURE = {
    "attribute": (own(count, n=int), r"'Own\.n'"),
    "list": (own(count_in_item, items=lambda: [0]), r"'Own\.items\[0\]'"),
    "dict": (own(count_in_item, items=collections.Counter), r"'Own\.items\[0\]'"),
    "array": (own(count_in_item, items=lambda: np.zeros(1)), r"'Own\.items'"),
    "tensor": (own(count_in_tensor, n=lambda: torch.zeros(())), r"'Own\.n'"),
    "buffer": (count_in_buffer, r"'Own\.total'"),
    "slot": (own(count_in_slot, part=Slotted), r"'Slotted\.n'"),
    "global": (own(count_in_global), "'CALLS'"),
    "cell": (count_in_cell, "'calls'"),
    "class": (count_in_class, r"'Counted\.n'"),
    "partial": (lambda: functools.partial(count, Slotted()), r"'Slotted\.n'"),
    "made class": (
        lambda: functools.partial(count, dataclasses.make_dataclass("Made", ["n"])(0)),
        r"'Made\.n'",
    ),
    "appended": (own(append, seen=list), r"'Own\.seen\[0\]'"),
    "deque": (own(append, seen=collections.deque), r"'Own\.seen\[0\]'"),
    "first call": (own(first_call_differs, started=bool), r"'Own\.started'"),
    "first input": (own(keep_first, first=lambda: None), r"'Own\.first'"),
    "scheduler": (scheduled, "ExponentialLR|SGD"),
    "iterator": (own(lambda self, x: x * next(self.c), c=itertools.count), r"iterator 'Own\.c'"),
    "zip": (
        own(lambda self, x: sum(a * b for a, b in zip(x, self.c, strict=False)), c=itertools.count),
        r"iterator 'Own\.c'",
    ),
    "__next__": (own(lambda self, x: x * self.c.__next__(), c=itertools.count), "iterator"),
    "queue": (own(lambda self, x: x * self.q.get(), q=filled_queue), r"queue 'Own\.q'"),
    "UserDict": (own(count_in_item, items=lambda: collections.UserDict({0: 0})), r"'Own\.items"),
    "thread's own": (thread_count, "hidden state"),
    "random": (own(lambda self, x: x * random.random()), "Python's global generator"),
    "np.random": (own(lambda self, x: x * np.random.rand()), "NumPy's global generator"),
    "Random": (
        own(lambda self, x: x * self.rng.random(), rng=lambda: random.Random(0)),
        r"generator 'Own\.rng'",
    ),
    "Generator": (
        own(lambda self, x: x * self.rng.random(), rng=lambda: np.random.default_rng(0)),
        r"generator 'Own\.rng'",
    ),
    "method of one": (
        own(lambda self, x: x * self.draw(), draw=lambda: np.random.RandomState(0).rand),
        r"generator 'Own\.draw'",
    ),
    "space": (
        own(lambda self, x: x * int(self.space.sample()), space=lambda: Discrete(99, seed=0)),
        "generator 'Discrete",
    ),
    "scan": (in_a_scan(own(count, n=int)), r"'Own\.n'"),
    "draw in a scan": (in_a_scan(own(lambda self, x: x * np.random.rand())), "NumPy's global"),
}


def anew(make):
    global CALLS
    CALLS = 0
    random.seed(0), np.random.seed(0)
    return make()


def three_calls(function):
    return [function(X * k).tolist() for k in (1, 2, 3)]


@pytest.mark.parametrize("name", IMPURE)
def test_a_function_that_changes_python_state_runs_eagerly_or_is_refused(name):
    make, place = IMPURE[name]
    expected = three_calls(ta.jit(anew(make), "eager"))
    function = anew(make)
    for backend in ("traced", "compiled"):
        with pytest.raises(ta.InputError, match=place):
            ta.jit(function, backend)(X)
    with pytest.warns(Notice, match=f"({place}).*eager backend"):
        assert three_calls(ta.jit(function)) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * np.random.default_rng().random(),
        lambda x: x * make_generator().random(),
        functools.partial(lambda rng, x: x * rng.random(), random.SystemRandom()),
    ],
)
def test_a_generator_without_a_seed_is_refused(function):
    with pytest.raises(ta.InputError, match="would freeze the draws"):
        ta.jit(function, "traced")(X)


def importing_a_clock(x):
    from time import monotonic

    return x * (monotonic() > 0)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: lambda x: x * (time.time() > 0), "time.time gives"),
        (lambda: lambda x: x * (datetime.now().year > 0), "datetime.now gives"),
        (own(lambda self, x: x * (self.clock() > 0), clock=lambda: time.monotonic), "Own.clock"),
        (lambda: lambda x: x * bool(Path(__file__).read_bytes()), "read_bytes gives"),
        (lambda: lambda x: x * Path(__file__).exists(), "Path.exists gives"),
        (own(lambda self, x: x * self.p.is_file(), p=lambda: Path(__file__)), "p.is_file gives"),
        (lambda: importing_a_clock, "time.monotonic gives"),
        (lambda clock=time: lambda x: x * (clock.localtime()[0] > 0), "time.localtime gives"),
        (own(lambda self, x: x * self.a[0], a=lambda: np.ones(2**22)), "items of 'Own.a'"),
        (own(lambda self, x: x * self.a[0], a=lambda: [1] * 2**17), "items of 'Own.a'"),
    ],
)
def test_what_cannot_be_watched_runs_eagerly_or_is_refused(make, named):
    with pytest.raises(ta.InputError, match=named):
        ta.jit(make(), "traced")(X)
    with pytest.warns(Notice, match=f"{named}.*eager backend"):
        assert ta.jit(make())(X).tolist() == [1, 2]


class Loading(nn.Module):
    FEE = 2

    def __init__(self):
        super().__init__()
        self.size = len(Path(__file__).read_bytes())

    @classmethod
    def made(cls):
        return cls()


class Charging(Loading):
    def forward(self, x):
        return x * Charging.FEE * super(Charging, self).FEE  # noqa: UP008


def test_what_a_constructor_reads_counts_only_if_the_call_may_make_an_instance():
    assert ta.jit(Charging(), "traced")(X).tolist() == [4, 8]
    for function in (lambda x: x * Loading().size, lambda x: x * Loading.made().size):
        with pytest.raises(ta.InputError, match="read_bytes gives"):
            ta.jit(function, "traced")(X)


def test_a_bare_scan_and_a_vmap_run_such_a_function_in_python():
    assert in_a_scan(own(count, n=int))()(X).tolist() == [2, 4]
    mapped = torch.vmap(ta.jit(Own(count, n=0)))
    with pytest.warns(Notice, match=r"'Own\.n'"):
        assert three_calls(mapped) == [[1, 2], [4, 8], [9, 18]]


def test_a_trace_that_fails_leaves_no_mark():
    def body(self, x):
        return count(self, x) * np.random.rand() * (1 if x.sum() > 0 else -1)

    expected = three_calls(anew(own(body, n=int)))
    with pytest.warns(Notice, match="can't be traced"):
        assert three_calls(ta.jit(anew(own(body, n=int)))) == expected


def test_a_lazy_constant_is_traced_but_not_one_that_is_made_of_a_weight():
    def body(self, x):
        if self.mask is None:
            self.mask, self.made = torch.arange(len(x)) * self.base + torch.tensor(1.0), True
        return x * self.mask

    module = Own(body, mask=None, made=False, base=2)
    assert three_calls(ta.jit(module, "traced")) == [[1, 6], [2, 12], [3, 18]]
    assert module(X).tolist() == [1, 6]
    with pytest.raises(ta.InputError, match=r"'Own\.mask'"):
        ta.jit(Own(body, mask=None, made=False, base=nn.Parameter(X.clone())), "traced")(X)


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("low", -X)
        self.register_buffer("high", X.clone())
        self.choice, self.mask = torch.distributions.Categorical(logits=X.clone()), None

    @functools.cached_property
    def width(self):
        return self.high - self.low

    def masked(self, x):
        if self.mask is None:
            self.mask = x.new_ones(2, 2).tril()
        return x * self.mask

    def noted(self, x):
        self.n, self.shape = x.shape[0], list(x.shape)
        return x * self.n


HARMLESS = {
    "lazy probs": lambda self, x: x * self.choice.probs,
    "cached_property": lambda self, x: x * self.width,
    "input's type": Bounded.masked,
    "input's shape": Bounded.noted,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_a_first_call_keeps_is_as_eager(name):
    def results(backend):
        function = ta.jit(functools.partial(HARMLESS[name], module := Bounded()), backend)
        first = function(X.half())
        module.high.add_(1), module.choice.logits.mul_(2)
        return first, function(X.half()), function(X.bfloat16()), getattr(module, "shape", [])

    torch.testing.assert_close(results("traced"), results("eager"))


def test_a_count_in_a_module_that_the_trace_imports_first_is_refused(tmp_path, monkeypatch):
    def function(x):
        import own_counts

        return count(own_counts, x)

    (tmp_path / "own_counts.py").write_text("n = 0")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ta.InputError, match=r"'own_counts\.n'"):
        ta.jit(function, "traced")(X)
    del sys.modules["own_counts"]


def test_what_every_call_sets_alike_is_set():
    network = nn.Dropout(0.5)
    assert torch.equal(ta.jit(lambda x: network.eval()(x), "traced")(X), X)
    assert not network.training


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_a_stock_hook_sets_is_no_hidden_state():
    class Layer(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    layer = nn.utils.weight_norm(Layer(2, 2))
    torch.testing.assert_close(ta.jit(layer, "traced")(X), layer(X))
