"""Each of JAX's primitives against JAX, on the values where torch would differ."""

import functools

import numpy as np
import pytest
import torch

import trl_agents as ta
from trl_agents._base.errors import InputError
from trl_agents._envs.jax.graph import Graph
from trl_agents._envs.jax.primitives import _SAME, DTYPES

from helpers import KEY

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

FLOATS = np.float32(
    [0, -0.0, 0.5, -0.5, 1, 2.5, -3.5, 0.49999997, 300, 3e9, np.inf, -np.inf, np.nan]
)
TABLE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
INDICES = np.int32([-9, -3, -1, 0, 1, 2, 3, 4, 9])
FEW = np.int32([[-9, 0, 2], [1, -1, 4], [3, 1, 1]])


def pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, -1, -7, limits.bits, limits.min, limits.max]).astype(dtype)


def of_integers(a, b):
    names = "add sub mul div rem max lt bitwise_xor "
    names += "shift_left shift_right_logical shift_right_arithmetic"
    unary = [-a, ~a, jnp.sign(a), a**3, a.astype(float), a.astype("int8"), a.astype("uint32")]
    return [getattr(lax, x)(a, b) for x in names.split()], a // b, a % b, unary


def of_floats(a, b):
    named = [getattr(lax, x)(a) for x in _SAME.split() if x not in BINARY and x != "lgamma"]
    named += [getattr(lax, x)(a, b) for x in (*BINARY, "div", "rem", "max", "min", "pow")]
    rounded = [lax.round(a), jnp.round(a), a // b, a % b, a.astype(bool)]
    rounded += [a.astype(x) for x in ("int8", "uint8", "int32", "uint32", "float16")]
    bits = lax.bitcast_convert_type(a, jnp.uint32)
    others = [lax.sign(a), lax.erf_inv(a), lax.logistic(a), lax.is_finite(a), a**-2, a**0]
    others += [
        lax.clamp(b, a, 1.0),
        bits,
        lax.bitcast_convert_type(bits ^ np.uint32(2**31), "float32"),
    ]
    return named, rounded, others


BINARY = ("add", "sub", "mul", "atan2", "eq", "ne", "lt", "le", "gt", "ge")


def ordered(x):
    ties = jnp.arange(len(x))
    found = [jnp.sort(x), jnp.argsort(x), lax.top_k(x, 9), jnp.argmax(x), jnp.argmin(x[:-1])]
    return found, lax.sort((x > 0, ties % 3, ties), num_keys=2), jnp.searchsorted(jnp.sort(x), x)


def reduced(x):
    x, whole = x % 7 - 3, x.astype("uint8")
    found = [f(x, axes) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min) for axes in ((2, 0), ())]
    found += [jnp.any(x > 2, 1), jnp.all(x > -3, 2), jnp.argmax(x > 0, 1), whole.sum(dtype="uint8")]
    running = (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)
    products = [jnp.einsum("abc,adc->bad", y, y) for y in (x, whole, x > 0)]
    return found, [f(x, 1, reverse) for f in running for reverse in (False, True)], products


def moved(x):
    found = [x.T, x[::2, 1:, ::-2], jnp.roll(x, 2, 1), jnp.tile(x, (2, 1, 1)), x.ravel("F")]
    found += [jnp.stack([x, -x], 2), jnp.split(x, [1, 3], 2), jnp.unstack(x, axis=1)]
    found += [lax.pad(x, x[0, 0, 1], [(1, 0, 0), (-1, 2, 1), (0, -2, 2)])]
    changed = x.at[1, 2, 3].set(x.sum()).at[2, 1:3].set(-x[0, :2]).at[7].set(0.0)
    return found, changed, [changed[1, 2, 3], changed[2, 2, 4], changed[1][2][2], changed[0, 0, 0]]


def read(mode, x, i, j):
    fixed = lax.dynamic_slice(x, (i[0], 7, j[0]), (2, 2, 3)), x[i[0], :, j[0]]
    found = [x.at[at].get(mode=mode) for at in [i, (i, j), np.s_[i[:, None], 1:3, j], i[0]]]
    found += [jnp.take_along_axis(x[:, 0].astype("uint32"), jnp.stack([i, j], 1), 1, mode=mode)]
    return fixed, found, jax.vmap(lambda y, k: lax.dynamic_slice(y, (k, k), (2, 3)))(x, i)


def written(mode, x, i, j):
    one = [(i[0], j[0], 1), i[0], np.s_[:, j[0]], np.s_[i[0], 1:3], (i[0], 9), (1, 1, 9)]
    found = [
        y.at[at].set(y[0, 0, 1], mode=mode) for at in one for y in (x, jnp.tile(x > 0, (1, 1, 2)))
    ]
    for kind in ("add", "multiply", "min", "max"):
        found += [getattr(x.at[i, :, j], kind)(x[:, :, 2], mode=mode)]
    found += [x.at[jnp.arange(3), j].set(-x[:, 0], mode=mode), (x < 0).at[i].max(x > 9, mode=mode)]
    found += [jax.vmap(lambda y, k: y.at[k].set(-y[0], mode=mode))(x, i)]
    return found, [lax.dynamic_update_slice(x, -y, (i[0], j[0], 3)) for y in (x[:2, :2], x[:1])]


def branches(i, x):
    cases = [lambda y: y + 1, lambda y: y * 2, lambda y: jax.nn.relu(y - 9)]
    return (
        lax.switch(i, cases, x),
        lax.cond(i > 0, *cases[:2], x),
        lax.select_n(i % 3, x, -x, x * x),
    )


def scans(x):
    def step(total, row):
        return total / 2 + row + x[0], (total, row > 3)

    found = [lax.scan(step, 0.0, y, reverse=r) for y in (x[:0], x[:3], x) for r in (False, True)]
    return found, lax.fori_loop(0, 90, lambda k, y: y.at[k % 7].add(y[k % 5] % 3), x)


def whiles(n):
    def collatz(n):  # 27 takes 111 steps
        def step(pair):
            return jnp.where(pair[0] % 2, 3 * pair[0] + 1, pair[0] // 2), pair[1] + n

        return lax.while_loop(lambda pair: pair[0] > 1, step, (n, jnp.zeros(2, int)))

    return collatz(n), jax.vmap(collatz)(n + jnp.arange(3))


def with_fixed_keys(x):
    """What doesn't depend on the inputs is JAX's own, even if it has no rule."""
    return x + jax.random.normal(jax.random.key(3), (5,)) + jnp.linalg.det(jnp.eye(3) * 2)


TABLES = np.stack([TABLE] * 9)
PLACES = [np.repeat(FEW, 3, 0), np.tile(FEW[:, ::-1], (3, 1))]
# A function, and a row of each argument for each call.
CASES = {
    **{x: (of_integers, *pairs(extremes(x))) for x in DTYPES if "int" in x},
    "floats": (of_floats, *pairs(FLOATS)),
    "order": (ordered, np.stack([FLOATS, FLOATS[::-1], FLOATS.round()])),
    "reductions": (reduced, TABLES[:2]),
    "moves": (moved, TABLES[:2]),
    **{f"read-{x}": (functools.partial(read, x), TABLES, *PLACES) for x in ("fill", "clip")},
    **{f"write-{x}": (functools.partial(written, x), TABLES, *PLACES) for x in ("drop", "clip")},
    "branches": (branches, INDICES, TABLES),
    "scans": (scans, TABLE.reshape(1, 60) * np.float32([[1], [-2]])),
    "whiles": (whiles, np.int32([1, 2, 16, 27])),
    "constants": (with_fixed_keys, TABLE[0]),
}


@pytest.mark.slow(but=["traced-uint32", "traced-whiles"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["traced", pytest.param("compiled", marks=pytest.mark.long)])
def test_primitives_agree_with_jax(name, backend):
    function, *arrays = CASES[name]
    graph = Graph(jax.make_jaxpr(function)(*(x[0] for x in arrays)))
    jitted = jax.jit(function)
    rows = [jax.tree.leaves(jitted(*row)) for row in zip(*arrays, strict=True)]
    expected = [as_tensor(np.stack(column)) for column in zip(*rows, strict=True)]
    given = list(map(as_tensor, arrays))
    agree = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-6, equal_nan=True)
    alone = graph(*(x[-1] for x in given))
    mapped = ta.jit(torch.vmap(graph), backend)(*given)
    for k, (one, all_rows, wanted) in enumerate(zip(alone, mapped, expected, strict=True)):
        exactly = {} if wanted.is_floating_point() else {"rtol": 0, "atol": 0}
        agree([one, all_rows], [wanted[-1], wanted], msg=f"Result {k}: {{}}".format, **exactly)


def as_tensor(array):
    return torch.from_numpy(array.copy()).to(DTYPES[array.dtype.name])


def test_draws_are_independent_and_have_jaxs_distributions():
    def draws(key):
        keys = [key, *jax.random.split(key), jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)]
        keys += [jax.random.key(jax.random.bits(key))]
        again = jax.random.wrap_key_data(jax.random.key_data(key))
        return jax.vmap(lambda x: jax.random.normal(x, (2,)))(jnp.stack([*keys, again])).ravel()

    graph = Graph(jax.make_jaxpr(draws)(jax.random.key(0)))
    (found,) = torch.vmap(graph)(ta.random.split(KEY, 10_000))
    assert torch.equal(found[:, :2], found[:, -2:])
    torch.testing.assert_close(found[:, :-2].T.cov(), torch.eye(12), rtol=0, atol=0.06)
    assert found.mean(0).abs().max() < 0.04


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.linalg.cholesky(jnp.diag(x)), "'cholesky' can't.* at .*test_jax_primitives"),
        (lambda x: lax.scan(lambda c, y: (c, lax.cbrt(y)), 0, x), "'cbrt' can't"),
        (lambda x: jax.debug.print("{}", 1), "'debug_print' can't"),
        (lambda x: lax.scan(lambda c, y: (c, jax.debug.print("{}", y)), 0, x), "'debug_print'"),
        (lambda x: x.at[0].apply(jnp.sin), "'scatter' in this form"),
        (lambda x: lax.reduce_or(x.astype(int), [0]), "'reduce_or' in this form"),
        (lambda x: lax.bitcast_convert_type(x, jnp.uint8), "'bitcast_convert_type' with these"),
        (lambda x: x.astype(jnp.bfloat16), "'convert_element_type' of bfloat16"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(function, message):
    with pytest.raises(InputError, match=message):
        Graph(jax.make_jaxpr(function)(np.ones(3, np.float32)))
