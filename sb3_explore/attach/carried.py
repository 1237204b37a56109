"""A bonus inside a model's zip.

It travels as bytes in the model's ``bonus_state`` attribute, so the zip opens where this package is not installed.
"""

import inspect
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.attach.payer import Payer
from sb3_explore.core import Bonus, archive
from sb3_explore.errors import UsageError

# These may differ between a saved bonus and the one that takes over from it.
_FREE_TO_CHANGE = ("seed", "learning_rate", "batch_size")


class LiveState:
    """The ``bonus_state`` of a model in memory. Whenever SB3 pickles it, it turns into the bytes of that moment."""

    __slots__ = ("learn_started", "payer")

    def __init__(self, payer: Payer, learn_started: float | None = None) -> None:
        self.payer = payer
        self.learn_started = learn_started

    def __bytes__(self) -> bytes:
        bonus = self.payer.bonus
        try:
            saved = bonus.snapshot()
        except NotImplementedError:
            # With no state_dict, the bonus is pickled like any other attribute of a model.
            saved = {"recipe": bonus.recipe(), "whole": bonus}
        return archive.dumps({"bonus": saved, "payer": self.payer.state_dict()}, allow_pickle=True)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return bytes, (bytes(self),)


def read_state(model: BaseAlgorithm) -> dict[str, Any] | None:
    """Return what ``model`` carries, if anything."""
    state = getattr(model, "bonus_state", None)
    return None if state is None else archive.loads(bytes(state), "The bonus in this model", allow_pickle=True)


def carried_bonus(model: BaseAlgorithm) -> Bonus | None:
    """Return the bonus that a model was trained with, by a callback or as its own, or None."""
    if isinstance(live := getattr(model, "bonus_state", None), LiveState):
        return live.payer.bonus
    state = read_state(model)
    if state is None:
        return None
    bonus = Bonus.from_recipe(state["bonus"]["recipe"])
    _restore(bonus, state["bonus"])
    return bonus.to(model.device)


def pick_up(model: BaseAlgorithm, payer: Payer) -> None:
    """Have a fresh bonus go on from the one that ``model`` carries. A bonus that is already set up stays as it is."""
    carried = getattr(model, "bonus_state", None)
    if isinstance(carried, LiveState) and carried.payer is payer:
        return
    state = read_state(model)
    if state is None:
        return
    saved, wanted = _describe(state["bonus"]["recipe"]), _describe(payer.bonus.recipe())
    if saved == wanted:
        if not payer.bonus.is_set_up:
            _restore(payer.bonus, state["bonus"])
        payer.load_state_dict(state["payer"])
    elif not payer.bonus.is_set_up and not isinstance(carried, LiveState):
        raise UsageError(
            f"This model was saved with {saved}, which {wanted} cannot go on from. "
            "Pass the same bonus, or run `del model.bonus_state` to start afresh."
        )


def _restore(bonus: Bonus, saved: dict[str, Any]) -> None:
    if "whole" in saved:
        vars(bonus).update(vars(saved["whole"]))
    else:
        bonus.restore(saved)


def _describe(value: Any) -> str:
    """Spell out a recipe so that equal settings read alike, in any process."""
    if isinstance(value, dict) and "class" in value and "arguments" in value:
        settings = {name: item for name, item in value["arguments"].items() if name not in _FREE_TO_CHANGE}
        return f"{value['class'].__name__}({_describe(settings)})"
    if isinstance(value, dict):
        return ", ".join(f"{name}={_describe(item)}" for name, item in sorted(value.items(), key=str))
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    if value is None or isinstance(value, int | str):
        return repr(value)
    return value.__name__ if inspect.isclass(value) else type(value).__name__
