import pytest

from sb3_explore import E3B, RND, CoinFlip, CountBonus, Product, SimHash, UsageError, make_bonus
from sb3_explore.bonuses import BONUSES
from sb3_explore.bonuses.names import canonical_name
from sb3_explore.lookup import keywords
from tests.bonuses.steps import noise, ready


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("CoinFlip", "coin_flip"),
        (" coin-flip ", "coin_flip"),
        ("NovelD", "noveld"),
        ("counts", "tabular"),
        ("CountBonus", "tabular"),
        ("E3B * RND", "e3b*rnd"),
        ("My.Module:Bonus * NGU", "My.Module:Bonus*ngu"),
    ],
)
def test_spellings(spelling, name):
    assert canonical_name(spelling) == name


@pytest.mark.parametrize("name", BONUSES)
def test_a_name_gives_a_fresh_bonus(name):
    assert type(make_bonus(name)) is BONUSES[name]
    assert make_bonus(name) is not make_bonus(name)


@pytest.mark.parametrize("bonus", ["simhash", SimHash, "sb3_explore.SimHash", "sb3_explore.bonuses.simhash:SimHash"])
def test_keywords_reach_the_bonus(bonus):
    assert make_bonus(bonus, {"bits": 7}).bits == 7


def test_a_made_bonus_is_used_as_it_is():
    bonus = CoinFlip()
    assert make_bonus(bonus) is bonus


def test_a_product_takes_keywords_by_factor():
    product = make_bonus("e3b*rnd*counts", {"e3b": {"ridge": 2.0}, "tabular": {"bins": 3}})
    inner = product.first
    assert [type(part) for part in (inner, inner.first, inner.second, product.second)] == [
        Product,
        E3B,
        RND,
        CountBonus,
    ]
    assert (inner.first.ridge, product.second.bins) == (2.0, 3)


@pytest.mark.parametrize(
    ("bonus", "kwargs", "message"),
    [
        ("coinflop", None, "Did you mean 'coin_flip'"),
        ("e3b*", None, "Unknown bonus ''"),
        ("e3b", {"rigde": 1}, "Did you mean 'ridge'"),
        ("e3b*rnd", {"ridge": 1}, "factor in bonus_kwargs 'ridge'"),
        ("e3b*rnd", {"e3b": 1}, "keywords.*must be a dict"),
        (RND(), {"seed": 1}, "already made"),
        ("sb3_explore.NoSuchBonus", None, "Cannot import"),
        ("collections.Counter", None, "must be a Bonus"),
        ("sb3_explore.Bonus", None, "lacks score, update"),
        (3, None, "must be a Bonus"),
    ],
)
def test_bad_input_is_named(bonus, kwargs, message):
    with pytest.raises(UsageError, match=message):
        make_bonus(bonus, kwargs)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("e3b", {"feature_dim": 100_000}),
        ("ngu", {"memory_size": 10**9}),
        ("rnd", {"output_dim": 10**9}),
        ("noveld", {"net_arch": [10**7]}),
        ("icm", {"batch_size": 10**10}),
        ("disagreement", {"n_models": 10**8}),
        ("re3", {"buffer_size": 10**12}),
        ("coin_flip", {"n_flips": 10**9}),
        ("coin_flip", {"replay_ratio": 10**9}),
        ("simhash", {"bits": 10**12}),
        ("noveld", {"episodic": "no"}),
        ("episodic_count", {"first_visit_only": "false"}),
    ],
    ids=str,
)
def test_an_absurd_size_or_a_word_for_a_boolean_is_refused_by_name(name, kwargs):
    with pytest.raises(UsageError, match=next(iter(kwargs))):
        ready(make_bonus(name, kwargs))


@pytest.mark.parametrize("name", BONUSES)
def test_a_count_may_be_written_as_a_float(name):
    counts = {key: x for key, p in keywords(BONUSES[name]).items() if type(x := p.default) is int}
    bonuses = [ready(make_bonus(name, {key: kind(x) for key, x in counts.items()})) for kind in (int, float)]
    for bonus in bonuses:
        bonus.update(noise(70, seed=0))
    assert bonuses[0].score(noise(5, seed=1)).tolist() == bonuses[1].score(noise(5, seed=1)).tolist()
