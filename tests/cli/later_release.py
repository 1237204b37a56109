"""A later release, in which the run, the algorithms and the bonuses have each gained a setting with a default."""

import inspect
from functools import wraps

from sb3_explore import RND, BonusDQN, CountBonus, DualCriticPPO, NovelD
from sb3_explore.experiments import Settings


def _add_keyword(monkeypatch, cls, name):
    original = cls.__init__

    @wraps(original)
    def init(self, *args, **kwargs):
        vars(self)[name] = kwargs.pop(name, 0)
        original(self, *args, **kwargs)

    parameters = [*inspect.signature(original).parameters.values()]
    parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=0))
    init.__signature__ = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
    monkeypatch.setattr(cls, "__init__", init)


def add_settings(monkeypatch):
    _add_keyword(monkeypatch, Settings, "added")
    for cls in (BonusDQN, DualCriticPPO):
        _add_keyword(monkeypatch, cls, "added_to_algorithm")
    for cls in (CountBonus, RND, NovelD):
        _add_keyword(monkeypatch, cls, "added_to_bonus")
