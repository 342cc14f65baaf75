"""Random programs on every backend, against plain torch.

`RANDOM_PROGRAMS=FIRST:COUNT` chooses the seeds of the long test.
"""

import os

import pytest
import torch
from random_programs import MEMBERS, Form, plain_scan, program, run
from torch.utils._pytree import tree_leaves, tree_map

import trl_agents as ta
from trl_agents._jit.plan import cutting, planning
from trl_agents._jit.trace import aliasing, parts

from helpers import BACKENDS

PACK = 50
FIRST, COUNT = map(int, os.environ.get("RANDOM_PROGRAMS", "10000:2000").split(":"))


def sharing(nest):
    places = [x.untyped_storage().data_ptr() for x in tree_leaves(nest)]
    return list(map(places.index, places))


def compare(programs, form, backends=BACKENDS):
    stacked = [x.inputs for x in programs]
    members = [tree_map(lambda x, k=k: x[k].clone(), stacked) for k in range(MEMBERS)]
    expected = [run(programs, form, plain_scan, inputs) for inputs in members]
    for backend in backends:
        fast = ta.jit(lambda inputs: run(programs, form, ta.scan, inputs), backend)
        if form.mapped:
            found = ta.jit(torch.vmap(fast), backend)(stacked)
            found = [tree_map(lambda x, k=k: x[k], found) for k in range(MEMBERS)]
        else:
            found = list(map(fast, members))
            assert sharing([members, found]) == sharing([members, expected]), backend
        torch.testing.assert_close(
            found, expected, rtol=1e-4, atol=1e-4, msg=lambda text, b=backend: f"{b}: {text}"
        )


def check_pack(seeds, form):
    try:
        compare([program(seed, form) for seed in seeds], form)
    except Exception:
        for half in (seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]) if seeds[1:] else ():
            check_pack(half, form)
        print(f"Seeds {seeds}, {form}:", *(program(x, form).source for x in seeds), sep="\n")
        raise


@pytest.mark.slow(but=["0-form0"])
@pytest.mark.parametrize(
    ("first", "form"),
    [
        (0, Form()),
        (100, Form((3,))),
        (200, Form((2,), reverse=True, gradients=True)),
        (300, Form((2, 2), mapped=True)),
    ],
)
def test_some_programs_of_each_form(first, form, monkeypatch):
    monkeypatch.setattr(aliasing, "_WORTH_IN_PLACE", 0)
    check_pack(range(first, first + 15), form)


def cut_everywhere(monkeypatch, every):
    """As if a new part began after so many nodes."""

    def cut(module, between_parts):
        for k, node in enumerate(list(module.graph.nodes)[::every] if between_parts else ()):
            if node.op == "call_function":
                with module.graph.inserting_before(node):
                    module.graph.call_function(parts.MARK, (str(k),))
        return cutting.cut(module, between_parts)

    monkeypatch.setattr(planning, "cut", cut)
    monkeypatch.setattr(cutting, "_WORTH_A_CUT", 1)


@pytest.mark.slow
def test_programs_that_are_cut_into_parts(monkeypatch):
    monkeypatch.setattr(aliasing, "_WORTH_IN_PLACE", 0)
    cut_everywhere(monkeypatch, 53)
    check_pack(range(500, 506), Form((3,)))


@pytest.mark.slow
def test_programs_in_which_inductor_reshapes_a_loop_that_must_wait_for_a_scatter():
    check_pack(range(100_359, 100_362), Form((3,), mapped=True))


@pytest.mark.long
def test_programs_whose_kernels_gcc_gets_wrong_if_it_inlines_them(monkeypatch):
    monkeypatch.setattr(aliasing, "_WORTH_IN_PLACE", 0)
    check_pack(range(400_750, 400_800), Form((3,), gradients=True))


@pytest.mark.long
@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, PACK))
def test_thousands_of_programs(first, monkeypatch):
    if first // PACK % 2:  # their tensors are too small to be worth writing in place
        monkeypatch.setattr(aliasing, "_WORTH_IN_PLACE", 0)
    if first // PACK % 3 == 0:
        cut_everywhere(monkeypatch, 211)
    check_pack(range(first, first + PACK), Form.of(first))
