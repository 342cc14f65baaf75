"""A jitted function follows what is changed in Python between its calls."""

import collections
import contextvars
import dataclasses
import functools
import multiprocessing
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import nn

import trl_agents as ta
from trl_agents._base.errors import Notice

X = torch.tensor([1.0, 2.0])
SCALE = 1.0


class Scaling(nn.Module):
    def forward(self, x):
        return x * self.scale


def by_attribute(value, halved):
    module = Scaling()
    module.scale = value
    return module, lambda: setattr(module, "scale", halved(module.scale))


def by_item(items, key):
    def halve():
        items[key] = items[key] / 2

    return lambda x: x * (items[key] if isinstance(items, TensorDict) else float(items[key])), halve


def by_cell():
    scale = torch.ones(())

    def halve():
        nonlocal scale
        scale = scale / 2

    return lambda x: x * scale, halve


def by_global(module):
    module.SCALE = 1.0
    function = (lambda x: x * SCALE) if module.__name__ == __name__ else lambda x: x * module.SCALE
    return function, lambda: setattr(module, "SCALE", module.SCALE / 2)


def by_class(on_instance):
    class Scaled:
        scale = 1.0

        @property
        def twice(self):
            return 2 * self.scale

    scaled = Scaled()
    target = scaled if on_instance else Scaled
    return lambda x: x * scaled.twice / 2, lambda: setattr(target, "scale", scaled.scale / 2)


def by_stock_option():
    layer = nn.LeakyReLU(1.0)
    return lambda x: -layer(-x), lambda: setattr(layer, "negative_slope", layer.negative_slope / 2)


def by_hook():
    layer = nn.Identity()
    return layer, lambda: layer.register_forward_hook(lambda module, x, y: y / 2)


def by_computed_name():
    settings, name = types.SimpleNamespace(factor=1.0), "factor"
    return lambda x: x * getattr(settings, name), by_item(vars(settings), name)[1]


@dataclasses.dataclass
class Settings:
    scale: float = 1.0


def through(holder, read, name="scale"):
    """`read(holder)` gives the attribute, which the traced code need not name."""
    setattr(holder, name, 1.0)
    return lambda x: x * read(holder), lambda: setattr(holder, name, getattr(holder, name) / 2)


def by_wrapper(wrap, read=lambda wrapper: wrapper["scale"]):
    wrapper = wrap(items := {"scale": 1.0})
    target = wrapper if isinstance(wrapper, collections.UserDict) else items
    return lambda x: x * read(wrapper), by_item(target, "scale")[1]


def by_import(read):
    module = sys.modules["imported_settings"] = types.ModuleType("imported_settings")
    return lambda x: x * read(), through(module, None)[1]


def import_module():
    import imported_settings

    return imported_settings.scale


def import_name():
    from imported_settings import scale

    return scale


def match_keyword(settings):
    match settings:
        case Settings(scale=value):
            return value


def match_position(settings):
    match settings:
        case Settings(value):
            return value


def by_order(kind):
    items = kind(a=1.0, b=0.5, c=0.25)

    def rotate():
        first = next(iter(items))
        items[first] = items.pop(first)

    return lambda x: x * next(iter(items.values())), rotate


def by_bytes():
    items = bytearray([4])
    return lambda x: x * items[0] / 4, lambda: items.insert(0, items[0] // 2)


def by_weak(make, read):
    weak = make(settings := Settings())
    return lambda x: x * read(weak), through(settings, None)[1]


def by_context():
    variable = contextvars.ContextVar("scale", default=1.0)
    return lambda x: x * variable.get(), lambda: variable.set(variable.get() / 2)


def by_environment():
    os.environ["OWN_SCALE"] = "1"

    def halve():
        os.environ["OWN_SCALE"] = str(float(os.environ["OWN_SCALE"]) / 2)

    return lambda x: x * float(os.environ["OWN_SCALE"]), halve


def by_default():
    def scaled(x, scale=1.0):
        return x * scale

    return scaled, lambda: setattr(scaled, "__defaults__", (scaled.__defaults__[0] / 2,))


def by_gradient():
    weight = nn.Parameter(torch.zeros(()))
    weight.grad = torch.ones(())
    return lambda x: x * weight.grad, lambda: setattr(weight, "grad", weight.grad / 2)


def by_literal_key(read):
    items = {"scale": 1.0, "zero": 0.0}
    alias = types.SimpleNamespace(same=items)
    return lambda x: x * (items["zero"] + read(alias)), by_item(items, "scale")[1]


CHANGED = {
    "number": lambda: by_attribute(1.0, lambda x: x / 2),
    "tensor": lambda: by_attribute(torch.ones(()), lambda x: x / 2),
    "weight": lambda: by_attribute(nn.Parameter(torch.ones(())), lambda x: nn.Parameter(x / 2)),
    "list": lambda: by_item([1.0], 0),
    "dict": lambda: by_item({"scale": 1.0}, "scale"),
    "array": lambda: by_item(np.ones(1), 0),
    "TensorDict": lambda: by_item(TensorDict(scale=torch.ones(())), "scale"),
    "cell": by_cell,
    "global": lambda: by_global(sys.modules[__name__]),
    "module": lambda: by_global(types.ModuleType("own_settings")),
    "class": lambda: by_class(False),
    "over the class": lambda: by_class(True),
    "stock option": by_stock_option,
    "hook": by_hook,
    "computed name": by_computed_name,
    "literal name": lambda: through(Settings(), lambda x: getattr(x, "scale", None)),
    "joined name": lambda: through(Settings(), lambda x, end="ale": getattr(x, "sc" + end)),
    "literal key": lambda: by_literal_key(lambda x: x.same.get("scale")),
    "dict with two names": lambda: by_literal_key(lambda x: sum(x.same.values())),
    "strided array": lambda: by_item(np.ones(4)[::2], 0),
    "import": lambda: by_import(import_module),
    "from import": lambda: by_import(import_name),
    "UserDict": lambda: by_wrapper(collections.UserDict),
    "ChainMap": lambda: by_wrapper(collections.ChainMap),
    "proxy": lambda: by_wrapper(types.MappingProxyType),
    "values": lambda: by_wrapper(dict.values, sum),
    "order": lambda: by_order(collections.OrderedDict),
    "order of a dict": lambda: by_order(dict),
    "bytearray": by_bytes,
    "weak reference": lambda: by_weak(weakref.ref, lambda x: x().scale),
    "weak proxy": lambda: by_weak(weakref.proxy, lambda x: x.scale),
    "thread's own": lambda: through(threading.local(), lambda x: x.scale),
    "context": by_context,
    "shared value": lambda: through(multiprocessing.Value("d"), lambda x: x.value, "value"),
    "environment": by_environment,
    "default": by_default,
    "gradient": by_gradient,
    "attrgetter": lambda: through(Settings(), operator.attrgetter("scale")),
    "new attrgetter": lambda: through(Settings(), lambda x: operator.attrgetter("scale")(x)),
    "match": lambda: through(Settings(), match_keyword),
    "match by position": lambda: through(Settings(), match_position),
    "equality": lambda: through(
        Settings(), lambda x: sum(k for k in (1, 0.5, 0.25) if x == Settings(k))
    ),
}
WAYS = {
    "jit": lambda f: ta.jit(f, "traced"),
    "vmap": lambda f: torch.vmap(ta.jit(f)),
    "argument": lambda f: functools.partial(ta.jit(lambda g, x: g(x), "traced"), f),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CHANGED)
def test_a_change_between_calls_is_followed(name, way):
    function, halve = CHANGED[name]()
    fast, found = WAYS[way](function), []
    for _ in range(3):
        found.append(fast(X)[0].item())
        halve()
    assert found == [1, 0.5, 0.25]


READS = {
    "plain": lambda self, x: x,
    "hasattr": lambda self, x: x if hasattr(x, "shape") else None,
    "getattr": lambda self, x: x * getattr(self, "absent", 1.0),
    "getattr of a module": lambda self, x: getattr(F, self.activation)(x),
    "next": lambda self, x: x.to(next(getattr(self, "layer", None).parameters()).device),
    "key": lambda self, x: x * self.options["one"] * self.options.get("absent", 1),
    "weight_norm": lambda self, x: x + 0 * self.layer(x),
    "torch.func.grad": lambda self, x: x + 0 * torch.func.grad(self.layer.weight_g.sum().mul)(x[0]),
}


@pytest.mark.slow(but=["getattr of a module"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", READS)
def test_only_a_change_that_the_code_may_read_traces_again(name, capsys):
    read = READS[name]

    class Engine:
        def __init__(self):
            self.calls, self.scale, self.history = 0, 1.0, []
            self.activation, self.options, self.loader = "relu", {"one": 1, "step": 0}, iter([])
            self.layer = nn.utils.weight_norm(nn.Linear(2, 2))
            self.fast = ta.jit(self.scaled, "traced")

        def scaled(self, x):
            print("traced")
            return read(self, x) * self.scale

        def step(self, scale):
            self.calls, self.scale = self.calls + 1, float(scale)
            self.options["step"] += 1
            self.layer(X).sum().backward()
            self.layer.zero_grad() if self.calls % 2 else None
            self.history.append(self.fast(X)[0].item())

    engine = Engine()
    for scale in (1, 1, 2, 1, 2):
        engine.step(scale)
    assert engine.history == [1, 1, 2, 1, 2]
    assert capsys.readouterr().out.count("traced") == 2
    with pytest.warns(Notice, match=r"'Engine\.scale' keeps changing"):
        list(map(engine.step, range(3, 13)))
