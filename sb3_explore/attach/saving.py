"""A bonus inside a model's zip.

It travels as bytes in the model's ``bonus_state`` attribute, so the zip opens where this package is not installed.
"""

from copy import deepcopy
from functools import partial
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.attach.reward import BonusCoef, IntrinsicReward
from sb3_explore.attach.scale import AutoScale, ReturnScale
from sb3_explore.attach.wrappers import refuse_wrapped
from sb3_explore.core import Bonus, archive, migrations
from sb3_explore.core.snapshots import describe, from_recipe, recipe, restore, snapshot_or_pickle
from sb3_explore.errors import UsageError
from sb3_explore.experience.recorder import original_space


class SavedWithModel:
    """The ``bonus_state`` of a model in memory. Whenever SB3 pickles it, it turns into the bytes of that moment."""

    __slots__ = ("bonus_coef", "reward")

    def __init__(self, reward: IntrinsicReward, bonus_coef: BonusCoef) -> None:
        self.reward, self.bonus_coef = reward, bonus_coef

    def __bytes__(self) -> bytes:
        (reward := self.reward).prepare_to_save()
        scales = {"scale": reward.scale.state_dict(), "return_scale": reward.return_scale.state_dict()}
        given = {"given_coef": reward.coef if callable(self.bonus_coef) else self.bonus_coef}
        return archive.dumps({"bonus": snapshot_or_pickle(reward.bonus), "payer": scales | given}, allow_pickle=True)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return bytes, (bytes(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedWithModel":
        return SavedWithModel(deepcopy(self.reward, memo), self.bonus_coef)


def connect(model: BaseAlgorithm, reward: IntrinsicReward, bonus_coef: BonusCoef) -> BonusCoef:
    """Set the bonus up for ``model``, going on from the state that the model carries, and have the model carry it.

    :return: ``bonus_coef``, or the saved one in place of None. The automatic scale would revive a bonus that has faded.
    """
    saved_coef = _restore_from_model(model, reward)
    bonus_coef = saved_coef if bonus_coef is None else bonus_coef
    if model.env is not None:
        refuse_wrapped(model.env)
        reward.bonus.to(model.device).setup(original_space(model.env), model.action_space, model.seed)
        reward.bonus.make_memory(model.n_envs)  # fails now if it would be too large
    vars(model)["bonus_state"] = SavedWithModel(reward, bonus_coef)
    return bonus_coef


def saved_state(model: BaseAlgorithm) -> dict[str, Any] | None:
    """Return what ``model`` carries, if anything."""
    if (carried := getattr(model, "bonus_state", None)) is None:
        return None
    state = archive.loads(bytes(carried), "The bonus in this model", allow_pickle=True)
    return state | {"payer": migrations.upgrade_scales(state["payer"], model.num_timesteps)}


def saved_bonus(model: BaseAlgorithm) -> Bonus | None:
    """Return the bonus that a model was trained with, by a callback or as its own, or None."""
    if isinstance(live := getattr(model, "bonus_state", None), SavedWithModel):
        return live.reward.bonus
    if (state := saved_state(model)) is None:
        return None
    return restore(from_recipe(state["bonus"]["recipe"]), state["bonus"]).to(model.device)


def goes_on_from(state: dict[str, Any], bonus: Bonus, in_full: bool = False) -> bool:
    """Tell whether ``bonus`` has the settings of the saved one.

    :param in_full: also tell apart whatever restoring the saved one would overwrite, such as an encoder's weights
    """
    saved = state["bonus"]
    spell = partial(describe, in_full=in_full)
    if in_full and "whole" in saved:
        spell = partial(spell, free=())
    # Made again, it has today's default for any keyword that was added since.
    return spell(recipe(from_recipe(saved["recipe"]))) == spell(recipe(bonus))


def _restore_from_model(model: BaseAlgorithm, reward: IntrinsicReward) -> float | None:
    """Have a fresh bonus go on from the one that ``model`` carries, and return the ``bonus_coef`` that that one had.

    A bonus that is already set up stays as it is.
    """
    carried, bonus = getattr(model, "bonus_state", None), reward.bonus
    if (isinstance(carried, SavedWithModel) and carried.reward is reward) or (state := saved_state(model)) is None:
        return None
    if goes_on_from(state, bonus):
        if not bonus.is_set_up:
            restore(bonus, state["bonus"])
        reward.scale = AutoScale.from_state_dict(state["payer"]["scale"])
        reward.return_scale = ReturnScale.from_state_dict(state["payer"]["return_scale"])
        return state["payer"]["given_coef"]
    if not bonus.is_set_up and not isinstance(carried, SavedWithModel):
        raise UsageError(
            f"This model was saved with {describe(state['bonus']['recipe'])}, which {describe(recipe(bonus))} cannot "
            "go on from. Pass the same bonus, or run `del model.bonus_state` to start afresh."
        )
    return None
