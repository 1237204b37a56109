"""An environment's steps as a bonus should see them: unnormalised, and with true final observations."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecFrameStack,
    VecNormalize,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)

from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.core.transitions import as_row, join, map_arrays, put, take
from sb3_explore.experience import patches
from sb3_explore.experience.replay import ReplayNotes
from sb3_explore.experience.rollout import RolloutSteps, in_rollout
from sb3_explore.features.spaces import flat_size
from sb3_explore.formulas import multiples

# Steps are batched in parts of about this many values, so that a rollout of pictures is never copied whole.
_VALUES_IN_A_PART = 2**21


class Recorded(NamedTuple):
    """Consecutive steps, with one row for each environment, then one for each again, and so on.

    :param ends: for each row that ends an episode, whether the environment said where it ended
    """

    steps: Transitions
    ends: dict[int, bool]

    @staticmethod
    def concatenate(parts: list["Recorded"]) -> "Recorded":
        offsets = accumulate((len(part.steps) for part in parts), initial=0)
        ends = {start + row: end for part, start in zip(parts, offsets, strict=False) for row, end in part.ends.items()}
        return Recorded(Transitions.concatenate([part.steps for part in parts]), ends)


class NewSteps:
    """The steps that the bonus has yet to learn from, in the order of their recording."""

    def __init__(self, rollout: RolloutBuffer | None = None) -> None:
        self._parts: list[Transitions | RolloutSteps] = []
        #: The learner's buffer, if it stores these same steps from its first row on.
        self.rollout = rollout
        self._shared_parts = self._shared_steps = 0
        #: The rows that end an episode for good.
        self.terminated: list[int] = []

    def add(self, steps: Transitions) -> None:
        self._parts.append(steps)

    def share_observations(self) -> None:
        """Drop the copies of what the learner's buffer holds by now."""
        while (buffer := self.rollout) is not None and self._shared_parts < len(self._parts):
            steps: Any = self._parts[self._shared_parts]
            if (end := self._shared_steps + len(steps) // buffer.n_envs) >= buffer.pos:
                return
            self._parts[self._shared_parts] = in_rollout(steps, buffer, self._shared_steps) or steps
            self._shared_parts, self._shared_steps = self._shared_parts + 1, end

    def __iter__(self) -> Iterator[Transitions]:
        return (part.whole() if isinstance(part, RolloutSteps) else part for part in self._parts)


class Recorder:
    """Collects steps at little cost, and turns many of them into :class:`Transitions` at once.

    :param observations: what the environment gave last, one row an environment
    :param memory: gives the steps their episodic factors
    """

    _shared: ClassVar[WeakValueDictionary[int, "Recorder"]] = WeakValueDictionary()

    def __init__(self, env: VecEnv | gym.Env, observations: Observations, memory: EpisodeMemory | None = None) -> None:
        self.env, self.memory = env, memory
        self.n_envs = env.num_envs if isinstance(env, VecEnv) else 1
        self.normalizer = observation_normalizer(env) if isinstance(env, VecEnv) else None
        space: Any = env.observation_space
        parts = space.items() if isinstance(space, spaces.Dict) else ()
        self._shapes = [(key, (-1, *part.shape)) for key, part in parts if part.shape is not None]  # a text has none
        self._action_shape = (-1, *(env.action_space.shape or ()))
        self._rows_in_a_part = _VALUES_IN_A_PART // max(flat_size(space), 1)
        self._undo = patches.nothing_to_undo
        self.is_open = False
        #: Each is shown whatever :meth:`take` returns, so that one recorder serves the bonus and the figures.
        self.listeners: list[Callable[[Recorded], None]] = []
        #: The steps since :meth:`take_new_steps`, and how many rows they have.
        self.new_steps, self.new_rows = NewSteps(), 0
        #: Those of the replay buffer in which the steps are stored, if there is one.
        self.notes: ReplayNotes | None = None
        self.restart(observations)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listeners": []}  # a copy of a model does not take its callbacks along

    @classmethod
    def shared_on(cls, env: VecEnv) -> "Recorder | None":
        """Return the recorder that takes listeners on this environment, if one is open."""
        recorder = cls._shared.get(id(env))
        return recorder if recorder is not None and recorder.is_open else None

    def open(self, is_shared: bool = False) -> None:
        """Get ready to record. Until :meth:`close`, this may change the environment."""
        self.is_open = True
        if is_shared:
            self._shared[id(self.env)] = self
        if (undo := patches.keep_final_observations(self.normalizer)) is not patches.nothing_to_undo:
            self._undo = undo

    def close(self) -> None:
        self.is_open = False
        self._undo()
        self._undo = patches.nothing_to_undo

    def restart(self, observations: Observations) -> None:
        """Begin new episodes in every environment. Call :meth:`flush` first."""
        self._observations = [self._original(observations)]
        self._actions: list[np.ndarray] = []
        self._finals: dict[int, Observations] = {}
        self._lost_lives: set[int] = set()
        self._latest = self._before_latest = observations
        if self.memory is not None:
            self.memory.begin(np.arange(self.n_envs), self.observations)

    @property
    def observations(self) -> Observations:
        """Where the environments are now."""
        return self._observations[-1]

    def continues_episode(self, env: VecEnv | None, last_obs: Observations) -> bool:
        """Tell whether a model with this environment and these observations goes on from the last recorded step."""
        # When a callback stops training, the environment has taken a step that the model has not noted.
        return env is self.env and (last_obs is self._latest or last_obs is self._before_latest)

    def _original(self, observations: Observations) -> Observations:
        if self.normalizer is not None:
            return self.normalizer.get_original_obs()
        if isinstance(observations, dict):
            # SB3's Dict replay buffer gives Discrete entries an extra axis, in place.
            return {key: np.array(observations[key]).reshape(shape) for key, shape in self._shapes}
        return observations.copy()

    def record(self, actions: np.ndarray, new_obs: Observations, dones: list[bool], infos: Any) -> None:
        """Note the step that the environments have just taken. Call it before that step goes into replay."""
        if True in dones:
            self._note_ends(dones, infos)
        self._actions.append(np.array(actions))
        self._observations.append(self._original(new_obs))
        self._before_latest, self._latest = self._latest, new_obs
        self.new_rows += self.n_envs
        if self.notes is not None:
            self.notes.rows.append(self.notes.buffer.pos)
        if len(self._actions) * self.n_envs >= self._rows_in_a_part:
            self.take()
            self.new_steps.share_observations()

    def _note_ends(self, dones: list[bool], infos: Any) -> None:
        key = "terminal_observation" if self.normalizer is None else patches.ORIGINAL_FINAL
        for env, done in enumerate(dones):
            if done:
                final, row = infos[env].get(key), len(self._actions) * self.n_envs + env
                self._finals[row] = None if final is None else as_row(final)
                if _is_lost_life(infos[env]):
                    self._lost_lives.add(row)
                if not infos[env].get("TimeLimit.truncated", False):
                    self.new_steps.terminated.append(self.new_rows + env)

    def flush(self) -> None:
        """Bring the new steps, replay's notes and the listeners up to the latest step."""
        if self._actions:
            self.take()

    def take(self) -> Recorded:
        """Batch the steps since the last call, and pass them on. There must be at least one."""
        if len(self._actions) == 1:
            (observations, starts), (actions,) = self._observations, self._actions
        else:
            visited, actions = join(self._observations), np.concatenate(self._actions)
            observations, starts = take(visited, slice(-self.n_envs)), take(visited, slice(self.n_envs, None))
        steps, finals = Transitions(observations, actions.reshape(self._action_shape), starts), self._finals
        ended = [row for row in finals if row not in self._lost_lives]
        self._observations, self._actions, self._finals, self._lost_lives = self._observations[-1:], [], {}, set()
        if finals:
            steps.next_observations = map_arrays(np.copy, starts)
            for row, final in finals.items():
                # Some simulators give no final observation. The next episode's first must not pass for it.
                put(steps.next_observations, row, take(observations, row) if final is None else take(final, 0))
        if self.memory is not None:
            steps.episodic_factors = self._factors(self.memory, steps, ended, starts)
            steps.envs = multiples(1, len(steps)) % self.n_envs
        recorded = Recorded(steps, {row: final is not None for row, final in finals.items()} if finals else finals)
        self.new_steps.add(steps)
        if self.notes is not None:
            self.notes.add(*recorded)
        for listener in self.listeners:
            listener(recorded)
        return recorded

    def take_new_steps(self) -> Iterator[Transitions]:
        """Return the new steps, in one batch unless that would be large, and forget them."""
        self.flush()
        parts, is_small = iter(self.new_steps), 0 < self.new_rows <= self._rows_in_a_part
        self.new_steps, self.new_rows = NewSteps(), 0
        return iter([Transitions.concatenate(list(parts))]) if is_small else parts

    def _factors(self, memory: EpisodeMemory, steps: Transitions, ended: list[int], starts: Observations) -> np.ndarray:
        if len(steps) == self.n_envs and not ended:
            return np.array(memory.visit(steps), dtype=np.float64)
        dones = np.zeros(len(steps), dtype=bool)
        dones[ended] = True
        return memory.visit_all(steps, dones.reshape(-1, self.n_envs), starts)


def _is_lost_life(info: dict[str, Any]) -> bool:
    """Tell whether an Atari game goes on after this end. A fresh episodic memory would then reward dying."""
    has_lives_left = "episode_frame_number" in info and bool(info.get("lives"))
    return has_lives_left and "episode" not in info and not info.get("TimeLimit.truncated", False)


def taken_actions(callback_locals: dict[str, Any]) -> np.ndarray:
    """Return the actions that the environment got, from the ``locals`` of a callback."""
    return callback_locals["clipped_actions" if "clipped_actions" in callback_locals else "actions"]


def observation_normalizer(venv: VecEnv | None) -> VecNormalize | None:
    """Return the ``VecNormalize`` that changes this environment's observations, if there is one."""
    normalizer = unwrap_vec_normalize(venv) if venv is not None else None
    return normalizer if normalizer is not None and normalizer.norm_obs else None


def original_space(venv: VecEnv) -> spaces.Space:
    """Return the space of the observations before ``VecNormalize``, with bounds in the order of the data."""
    normalizer = observation_normalizer(venv)
    if normalizer is not None:
        venv = normalizer.venv
    space = venv.observation_space
    stack = unwrap_vec_wrapper(venv, VecFrameStack)
    if stack is not None and stack.observation_space == space:
        space = _stacked_space(stack.stacked_obs)
    if normalizer is not None and isinstance(space, spaces.Dict):
        space = spaces.Dict({key: _image_before(normalizer, key, part) for key, part in space.items()})
    return space


def _stacked_space(stack: Any) -> spaces.Space:
    # VecFrameStack repeats each bound (x x y y) but appends whole frames (x y x y).
    frame = stack.observation_space
    if isinstance(frame, spaces.Dict):
        return spaces.Dict({key: _stacked_space(part) for key, part in stack.sub_stacked_observations.items()})
    low, high = (np.concatenate([bound] * stack.n_stack, axis=stack.repeat_axis) for bound in (frame.low, frame.high))
    return spaces.Box(low, high, dtype=frame.dtype)


def _image_before(normalizer: VecNormalize, key: str, part: spaces.Space) -> spaces.Space:
    # VecNormalize overwrites an image's entry in the Dict that it shares with the environment beneath it.
    shape = part.shape or ()
    if len(shape) == 3 and key in (normalizer.norm_obs_keys or ()):
        overwritten = spaces.Box(-normalizer.clip_obs, normalizer.clip_obs, shape, np.float32)
        return spaces.Box(0, 255, shape, np.uint8) if part == overwritten else part
    return part
