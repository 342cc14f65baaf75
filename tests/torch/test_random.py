import math

import pytest
import torch
from torch.nn.functional import dropout, gumbel_softmax

import trl_agents as ta
from trl_agents._torch.randomness import KeyedRandomness

from helpers import KEY

N = 40_000


def splitmix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def test_the_hash_is_splitmix64_twice():
    """Stored runs depend on these bits."""
    assert splitmix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # the generator's known first output
    base = 0x243F6A8885A308D3
    assert ta.random.key(7).item() % 2**64 == splitmix(splitmix(base + 7) ^ base)


@pytest.mark.parametrize("backend", ["eager", "traced", "compiled"])
def test_the_hash_has_those_bits_on_each_backend_and_under_vmap(backend):
    def function(keys, data):
        both = torch.vmap(ta.random.fold_in, (0, 1))(keys, data.T)
        by_key = torch.vmap(lambda key: ta.random.fold_in(key, -5))(keys)
        return both, by_key, torch.vmap(lambda x: ta.random.fold_in(keys[0], x))(data[0].int())

    def folded(key, data):
        key = (key ^ 0x452821E638D01377) % 2**64
        return splitmix(splitmix((key + data) % 2**64) ^ key)

    keys = [2**63 - 1, -(2**63), 12345]
    data = torch.arange(-60, 60).view(3, 40)
    both, by_key, by_data = ta.jit(function, backend)(torch.tensor(keys), data)
    for key, row, found in zip(keys, data.tolist(), both.tolist(), strict=True):
        assert [x % 2**64 for x in found] == [folded(key, x) for x in row]
    assert [x % 2**64 for x in by_key.tolist()] == [folded(key, -5) for key in keys]
    assert torch.equal(by_data, both[0])


def test_a_users_own_export_holds_only_torchs_operators():
    class Noise(torch.nn.Module):
        def forward(self, key):
            return ta.random.uniform(ta.random.fold_in(key, 3), (4,))

    exported = torch.export.export(Noise(), (KEY,))
    assert not any("trl_agents" in str(node.target) for node in exported.graph.nodes)
    assert torch.equal(exported.module()(KEY), Noise()(KEY))


def test_keys_are_distinct_and_do_not_depend_on_the_count():
    many = ta.random.split(KEY, 1000)
    assert torch.equal(many[:3], ta.random.split(KEY, 3))
    folded = ta.random.fold_in(KEY, torch.arange(1000))
    assert len(torch.cat([many, folded, KEY[None]]).unique()) == 2001
    assert folded[5] == ta.random.fold_in(KEY, 5)
    assert ta.random.fold_in(KEY, 2**64 - 1) == ta.random.fold_in(KEY, -1)
    for wrong in (1.5, torch.tensor(1.5)):
        with pytest.raises(ta.InputError, match="whole numbers"):
            ta.random.fold_in(KEY, wrong)


def test_draws_have_their_distributions():
    uniform, normal = ta.random.uniform(KEY, (N,), -1, 3), ta.random.normal(KEY, (N,))
    assert -1 <= uniform.min() < uniform.max() < 3
    assert (uniform.mean(), uniform.var()) == pytest.approx((1, 4 / 3), abs=0.03)
    assert (normal.mean(), normal.std(), (normal**4).mean() / 3) == pytest.approx(
        (0, 1, 1), abs=0.04
    )
    neighbours = torch.vmap(ta.random.normal)(ta.random.fold_in(KEY, torch.arange(N)))
    assert abs(torch.corrcoef(torch.stack([neighbours[1:], neighbours[:-1]]))[0, 1]) < 0.02
    assert (ta.random.randint(KEY, (N,), 2, 5).bincount() / N).tolist() == pytest.approx(
        [0, 0, 1 / 3, 1 / 3, 1 / 3], abs=0.01
    )
    logits = torch.tensor([0.2, 0.0, 0.8]).log().expand(N, 3)
    assert (ta.random.categorical(KEY, logits).bincount() / N).tolist() == pytest.approx(
        [0.2, 0, 0.8], abs=0.01
    )
    assert ta.random.bernoulli(KEY, 0.3, (N,)).float().mean() == pytest.approx(0.3, abs=0.01)
    order = ta.random.permutation(KEY, 50).tolist()
    assert sorted(order) == list(range(50)) != order


@pytest.mark.slow
def test_compiled_draws_are_the_eager_ones():
    def draws(key, highs):
        key = ta.random.fold_in(ta.random.split(key)[1], 3)
        return ta.random.uniform(key, (37,)), ta.random.randint(key, (5, 3), 0, highs)

    highs = torch.tensor([2, 7, 100])
    torch.testing.assert_close(
        ta.jit(draws, "compiled")(KEY, highs), draws(KEY, highs), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: torch.randn_like(x), 0, 1),
        (lambda x: torch.randn(N), 0, 1),
        (lambda x: torch.rand_like(x), 0.5, 12**-0.5),
        (lambda x: x.clone().uniform_(1, 3), 2, 3**-0.5),
        (lambda x: x.clone().normal_(2, 3), 2, 3),
        (lambda x: torch.normal(x, 2 * x), 1, 2),
        (lambda x: x.clone().exponential_(2), 0.5, 0.5),
        (lambda x: torch.bernoulli(x / 2), 0.5, 0.5),
        (lambda x: torch.randint(3, (N,)).float(), 1, math.sqrt(2 / 3)),
        (lambda x: dropout(x, 0.2), 1, 0.5),
        (lambda x: torch.multinomial(torch.tensor([0.1, 0.9]), N, True).float(), 0.9, 0.3),
        (lambda x: torch.multinomial(torch.stack([x, 9 * x], 1), 2)[:, 0].float(), 0.9, 0.3),
        (lambda x: gumbel_softmax(torch.stack([x, x], 1), hard=True)[:, 0], 0.5, 0.5),
        (lambda x: torch.randperm(N) / N, 0.5, 12**-0.5),
    ],
)
def test_torchs_own_draws_come_from_the_key(draw, mean, deviation):
    def keyed(x, key):
        with KeyedRandomness(key):
            return draw(x), draw(x)

    before = torch.get_rng_state()
    first, second = keyed(torch.ones(N), KEY)
    assert torch.equal(torch.get_rng_state(), before)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.04)
    assert not torch.equal(first, second)
    mapped = torch.vmap(ta.jit(keyed), (None, 0))(torch.ones(N), torch.stack([KEY, KEY + 1]))[0]
    torch.testing.assert_close(mapped[0], first)


def test_a_draw_without_a_keyed_form_is_still_pure():
    def keyed(key):
        with KeyedRandomness(key):
            return torch.distributions.Beta(2.0, 2.0).sample((5,))

    before = torch.get_rng_state()
    assert torch.equal(keyed(KEY), keyed(KEY))
    assert not torch.equal(keyed(KEY), keyed(KEY + 1))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("bad", [0, torch.zeros(()), ta.random.split(KEY)])
def test_what_is_no_key_is_refused(bad):
    with pytest.raises(ta.InputError, match="Expected one key"):
        ta.random.normal(bad, (2,))
