"""Making a bonus from its name."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeAlias

from sb3_explore.bonuses.coin_flip import CoinFlip
from sb3_explore.bonuses.count import CountBonus
from sb3_explore.bonuses.disagreement import Disagreement
from sb3_explore.bonuses.e3b import E3B
from sb3_explore.bonuses.episodic_count import EpisodicCount
from sb3_explore.bonuses.etd import ETD
from sb3_explore.bonuses.icm import ICM
from sb3_explore.bonuses.ngu import NGU
from sb3_explore.bonuses.noveld import NovelD
from sb3_explore.bonuses.re3 import RE3
from sb3_explore.bonuses.ride import RIDE
from sb3_explore.bonuses.rnd import RND
from sb3_explore.bonuses.simhash import SimHash
from sb3_explore.bonuses.tile_count import TileCount
from sb3_explore.core import Bonus, Product
from sb3_explore.errors import UsageError, unknown
from sb3_explore.lookup import check_keywords, import_object

#: A bonus, its class, its name, a product of names such as "e3b*rnd", or an import path.
BonusLike: TypeAlias = Bonus | type[Bonus] | str

BONUSES: dict[str, type[Bonus]] = {
    "tabular": CountBonus,
    "rnd": RND,
    "episodic_count": EpisodicCount,
    "simhash": SimHash,
    "icm": ICM,
    "disagreement": Disagreement,
    "re3": RE3,
    "coin_flip": CoinFlip,
    "e3b": E3B,
    "noveld": NovelD,
    "ride": RIDE,
    "ngu": NGU,
    "tile_count": TileCount,
    "etd": ETD,
}


def _folded(name: str) -> str:
    return name.strip().casefold().replace("_", "").replace("-", "")


_NAMES = {_folded(alias): name for name, cls in BONUSES.items() for alias in (name, cls.__name__)}
_NAMES |= {"count": "tabular", "counts": "tabular"}


def canonical_name(name: str) -> str:
    """Spell a bonus's name as ``BONUSES`` does. An import path stays as it is."""
    if "*" in name:
        return "*".join(map(canonical_name, name.split("*")))
    if "." in name or ":" in name:
        return name.strip()
    if _folded(name) not in _NAMES:
        raise unknown("bonus", name, BONUSES)
    return _NAMES[_folded(name)]


def make_bonus(bonus: BonusLike, bonus_kwargs: Mapping[str, Any] | None = None) -> Bonus:
    """Return ``bonus`` itself, or a fresh one of that class, name or import path.

    :param bonus_kwargs: the constructor's keywords; for a product, a dict of them under each factor's name
    """
    if not isinstance(bonus_kwargs, Mapping | None):
        raise UsageError(f"A bonus's keywords in bonus_kwargs must be a dict, not {bonus_kwargs!r}.")
    kwargs = dict(bonus_kwargs or {})
    if isinstance(bonus, Bonus):
        if kwargs:
            raise UsageError("bonus_kwargs goes with a bonus's name or class. This bonus is already made.")
        return bonus
    if isinstance(bonus, str):
        first, *others = names = canonical_name(bonus).split("*")
        if others:
            for key in kwargs.keys() - set(names):
                raise unknown("factor in bonus_kwargs", key, names)
            product = make_bonus(first, kwargs.get(first))
            for name in others:
                product = product * make_bonus(name, kwargs.get(name))
            return product
        bonus = BONUSES.get(first) or import_object(first)
    if not (isinstance(bonus, type) and issubclass(bonus, Bonus)):
        raise UsageError(f"bonus must be a Bonus, or the class, name or import path of one, not {bonus!r}.")
    if missing := sorted(bonus.__abstractmethods__):
        raise UsageError(f"The bonus {bonus.__name__} lacks {', '.join(missing)}.")
    check_keywords(bonus, kwargs)
    return bonus(**kwargs)


def with_keywords(recipe: dict[str, Any], bonus_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved bonus's recipe with these keywords, given as :func:`make_bonus` takes them."""
    recipe = deepcopy(recipe)
    if recipe["class"] is not Product:
        changes = [(recipe, bonus_kwargs)]
    else:
        factors = {_NAMES.get(_folded(cls := part["class"].__name__), cls): part for part in _factors(recipe)}
        for key in bonus_kwargs.keys() - factors.keys():
            raise unknown("factor in bonus_kwargs", key, factors)
        changes = [(factors[name], kwargs) for name, kwargs in bonus_kwargs.items()]
    for part, kwargs in changes:
        check_keywords(part["class"], kwargs)
        part["arguments"].update(kwargs)
    return recipe


def _factors(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    if recipe["class"] is not Product:
        return [recipe]
    return [factor for part in recipe["arguments"].values() for factor in _factors(part["recipe"])]
