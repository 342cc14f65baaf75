"""A jitted function follows what is changed in Python between its calls."""

import functools
import sys
import types

import numpy as np
import pytest
import torch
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


def test_only_a_change_that_the_code_may_read_traces_again(capsys):
    class Trainer:
        def __init__(self):
            self.calls, self.scale, self.history = 0, 1.0, []
            self.fast = ta.jit(self.scaled, "traced")

        def scaled(self, x):
            print("traced")
            return x * self.scale

        def step(self, scale):
            self.calls, self.scale = self.calls + 1, float(scale)
            self.history.append(self.fast(X)[0].item())

    trainer = Trainer()
    for scale in (1, 1, 2, 1, 2):
        trainer.step(scale)
    assert trainer.history == [1, 1, 2, 1, 2]
    assert capsys.readouterr().out.count("traced") == 2
    with pytest.warns(Notice, match=r"'Trainer\.scale' keeps changing"):
        list(map(trainer.step, range(3, 13)))
