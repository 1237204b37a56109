"""A check that a bonus keeps the promises that every attachment relies on."""

import pickle
import random
import tempfile
import warnings
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_explore.bonuses.names import BonusLike, make_bonus
from sb3_explore.core import Bonus, EpisodeMemory, Observations, Transitions
from sb3_explore.core.snapshots import from_recipe, recipe
from sb3_explore.core.transitions import as_row, join, put, take
from sb3_explore.errors import UsageError

_STATES = 24
# Not a round number, so that a bonus that learns in minibatches is left with steps in hand.
_LESSON_STEPS = 150
_PACE_TOLERANCE = 3.0


class BrokenPromise(AssertionError):
    """A bonus does not do what its interface says."""


class _Refusal(Exception):
    """A bonus has said that it cannot read a space. The argument is its own error."""


def check_bonus(
    bonus: BonusLike,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    *,
    bonus_kwargs: dict[str, Any] | None = None,
    same_pace: bool = True,
) -> None:
    """Raise an ``AssertionError`` that names the first promise that ``bonus`` breaks.

    The checks run on fresh bonuses with the same arguments, and on steps drawn from the spaces.

    :param bonus: a bonus, or its class, name or import path
    :param observation_space: if left out, a Box, a Discrete and a Dict are tried in turn. A bonus may refuse any two
        of them, with a ``ValueError`` or ``NotImplementedError`` in ``build``. Any other exception on the Discrete
        or the Dict gives a warning.
    :param action_space: three choices if left out
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param same_pace: false for a bonus that is meant to learn by the call, not by the step
    """
    action_space = spaces.Discrete(3) if action_space is None else action_space
    if not (isinstance(observation_space, spaces.Space | None) and isinstance(action_space, spaces.Space)):
        raise UsageError("check_bonus takes two spaces after the bonus: env.observation_space and env.action_space.")
    bonus = make_bonus(bonus, bonus_kwargs)
    tried = _default_spaces() if observation_space is None else [observation_space]
    errors: list[Exception] = []
    for space in tried:
        try:
            _Trial(bonus, space, action_space).check_all(same_pace)
        except _Refusal as refusal:
            errors.append(refusal.args[0])
        except BrokenPromise as broken:
            if space is not tried[0]:
                broken.args = (f"{broken} That was on {_advice(space)}",)
            raise
        except Exception as error:
            # A bonus that was written for vectors alone is sound, although it does not say so.
            if space is tried[0]:
                raise
            errors.append(error)
            cause = f"{type(error).__name__} ({error})"
            warnings.warn(f"{type(bonus).__name__} raised {cause} on {_advice(space)}", stacklevel=2)
    if len(errors) == len(tried):
        raise errors[0]


def _default_spaces() -> list[spaces.Space]:
    plane = spaces.Box(-1, 1, (2,))
    mixed = spaces.Dict(position=plane, room=spaces.Discrete(5), speed=spaces.Box(-np.inf, np.inf, (1,)))
    return [plane, spaces.Discrete(30), mixed]


def _advice(space: spaces.Space) -> str:
    return (
        f"the observation space {space}. To read it, use ObservationEncoder. If the bonus is not meant for it, "
        "raise a ValueError in build, or give check_bonus an observation_space."
    )


class _Trial:
    """One bonus's checks. ``trained`` has had one lesson, and no check teaches it more."""

    def __init__(self, bonus: Bonus, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.recipe, self.spaces = recipe(bonus), (observation_space, action_space)
        try:
            self.fresh()  # first, so that the bonus itself refuses a space that it cannot read
        except (ValueError, NotImplementedError) as error:
            raise _Refusal(error) from error
        states = _draw(observation_space, _STATES + 1)
        self.steps = Transitions(take(states, slice(-1)), _draw(action_space, _STATES), take(states, slice(1, None)))
        # Half of the steps stay unseen, and the rest come at unequal rates, so that scores differ.
        self.lesson = self.steps[np.arange(_LESSON_STEPS) ** 2 % (_STATES // 2 - 1)]
        self.trained = self.fresh(lessons=1)

    def check_all(self, same_pace: bool) -> None:
        self.check_score()
        self.check_random_stream()
        self.check_update()
        if same_pace:
            self.check_pace()
        self.check_saving()
        self.check_memory()

    def fresh(self, lessons: int = 0) -> Bonus:
        bonus = from_recipe(deepcopy(self.recipe))
        bonus.setup(*self.spaces, seed=0)
        for _ in range(lessons):
            bonus.update(deepcopy(self.lesson))
        return bonus

    def scores(self, bonus: Bonus) -> np.ndarray:
        return np.array(bonus.score(deepcopy(self.steps)))

    def require(self, is_kept: Any, promise: str, finding: str) -> None:
        if not is_kept:
            raise BrokenPromise(f"{self.recipe['class'].__name__} breaks the promise that {promise}: {finding}.")

    def require_values(self, values: Any, rows: int, method: str) -> None:
        promise = f"{method} returns one finite float a row"
        self.require(isinstance(values, np.ndarray), promise, f"it gave a {type(values).__name__}, not a NumPy array")
        self.require(values.shape == (rows,), promise, f"it gave shape {values.shape}, not ({rows},)")
        self.require(values.dtype.kind == "f", promise, f"it gave {values.dtype}")
        self.require(np.isfinite(values).all(), promise, "it gave NaN or infinity")

    def check_score(self) -> None:
        for bonus in (self.fresh(), self.trained):
            for rows in (_STATES, 1):
                self.require_values(bonus.score(deepcopy(self.steps[:rows])), rows, "score")
        scores = self.scores(self.trained)
        self.require(_equal(scores, self.scores(self.trained)), "score changes nothing", "a second call differs")
        alone = np.concatenate([self.trained.score(row) for row in deepcopy(self.steps).split(1)])
        self.require(_close(scores, alone), "no row depends on another", "rows score differently one at a time")

    def check_random_stream(self) -> None:
        before = _global_random_state()
        scores = self.scores(self.fresh(lessons=1))
        finding = "it moved the global generator of Python, NumPy or torch, which the agent draws from"
        self.require(before == _global_random_state(), "it has its own random stream", finding)
        finding = "two bonuses with one seed and the same steps score differently; draw from self.seed in build"
        self.require(_equal(scores, self.scores(self.fresh(lessons=1))), "a seed repeats a run", finding)

    def check_update(self) -> None:
        expected = self.scores(self.fresh(lessons=2))
        if self.trained.make_memory(1) is None:
            finding = f"no score moved in {2 * _LESSON_STEPS} steps"
            self.require(not _equal(expected, self.scores(self.fresh())), "update learns", finding)

        bonus = self.fresh(lessons=1)
        self.scores(bonus)
        bonus.update(deepcopy(self.lesson))
        self.require(_equal(expected, self.scores(bonus)), "score changes nothing", "it alters what is learned next")

        bonus = self.fresh()
        for _ in range(2):
            batch = deepcopy(self.lesson)
            untouched = pickle.dumps(batch)
            bonus.score(batch)
            bonus.update(batch)
            self.require(pickle.dumps(batch) == untouched, "a batch is left as it came", "score or update wrote to it")
            _overwrite(batch, self.steps[-1:])
        finding = "the scores moved when the caller reused its arrays"
        self.require(_equal(expected, self.scores(bonus)), "update copies what it keeps", finding)

    def check_pace(self) -> None:
        start, moves = self.scores(self.fresh()), []
        for size in (1, _LESSON_STEPS):
            bonus = self.fresh()
            for batch in deepcopy(self.lesson).split(size):
                bonus.update(batch)
            moves.append(np.abs(_shares(self.scores(bonus)) - _shares(start)).sum())
        finding = (
            f"the scores moved by {moves[0]:.2g} after single steps, and by {moves[1]:.2g} after one batch of them"
        )
        is_even = max(moves) <= _PACE_TOLERANCE * min(moves) + 1e-6
        self.require(is_even, "it learns at the same pace whatever the batch size", finding)

    def check_saving(self) -> None:
        if type(self.trained).state_dict is Bonus.state_dict:
            return
        bonus = self.fresh(lessons=1)
        with tempfile.TemporaryDirectory() as folder:
            bonus.save(Path(folder, "bonus"))
            loaded = Bonus.load(Path(folder, "bonus"))
        promise = "loading brings back all that was learned"
        self.require(_equal(self.scores(bonus), self.scores(loaded)), promise, "the loaded bonus scores differently")
        for twin in (bonus, loaded):
            twin.update(deepcopy(self.lesson))
        self.require(_equal(self.scores(bonus), self.scores(loaded)), promise, "the loaded bonus learns differently")

    def check_memory(self) -> None:
        scores, factors = self.scores(self.trained), np.linspace(0, 2, _STATES)
        scaled = self.trained.score(replace(deepcopy(self.steps), episodic_factors=factors))
        # A product hands its factors to both bonuses, or both memories' factors to one.
        if self.trained.make_memory(1) is None:
            self.require(
                _close(scaled, scores), "a bonus with no memory ignores episodic factors", "they moved a score"
            )
            return
        promise = "score is the episodic factor times a lifelong part"
        self.require(_close(scaled, factors * scores), promise, "it does not follow batch.factors()")

        # [time, environment]. The second environment stays among states that the first has seen or will see.
        rows = np.array([[0, 1], [1, 0], [2, 1], [0, 0], [1, 2], [3, 1]])
        together = self.play(self.memory(2), rows, restart=3)
        apart = [self.play(self.memory(1), rows[:, :1], restart=3), self.play(self.memory(1), rows[:, 1:])]
        finding = "an environment's factors depend on another's steps or resets"
        self.require(_close(together, np.hstack(apart)), "each environment has its own memory", finding)
        memory = self.memory(1)
        first, again = (self.play(memory, rows[:1, :1]) for _ in range(2))
        self.require(_close(first, again), "begin forgets the last episode", "the same first step scores differently")
        self.require(_equal(scores, self.scores(self.trained)), "only update learns", "its memory moved a score")

    def memory(self, n_envs: int) -> EpisodeMemory:
        memory = self.trained.make_memory(n_envs)
        assert memory is not None
        return memory

    def play(self, memory: EpisodeMemory, rows: np.ndarray, restart: int | None = None) -> np.ndarray:
        """Return the factors of these steps. Environment 0 begins a second episode at the time ``restart``."""
        memory.begin(np.arange(rows.shape[1]), self.steps[rows[0]].observations)
        factors = []
        for time, row in enumerate(rows):
            if time == restart:
                memory.begin(np.arange(1), self.steps[row[:1]].observations)
            factors.append(memory.visit(self.steps[row]))
            self.require_values(factors[-1], len(row), "a memory's visit")
        return np.array(factors)


def _draw(space: spaces.Space, rows: int) -> Observations:
    space = deepcopy(space)
    space.seed(0)
    return join([as_row(space.sample()) for _ in range(rows)])


def _overwrite(batch: Transitions, step: Transitions) -> None:
    for field in ("observations", "actions", "next_observations"):
        for row in range(len(batch)):
            put(getattr(batch, field), row, take(getattr(step, field), 0))


def _global_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), th.get_rng_state().numpy()))


def _shares(scores: np.ndarray) -> np.ndarray:
    """Take out the scale, which a normalised bonus draws from the scores that it happened to give."""
    return scores / (np.abs(scores).sum() or 1)


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-6, atol=0)


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    """Allow for rounding, which in float32 depends on the batch's size."""
    return np.allclose(first, second, rtol=1e-3, atol=1e-4 * np.abs(second).max())
