"""An environment's steps as a bonus should see them: unnormalised, and with true final observations."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.attach import patches
from sb3_explore.attach.normalization import observation_normalizer
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.core.transitions import as_row, join, map_arrays, put, take
from sb3_explore.formulas.scalars import multiples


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


class Recorder:
    """Collects steps at little cost, and turns many of them into :class:`Transitions` at once.

    :param observations: what the environment gave last, one row an environment
    :param memory: gives the steps their episodic factors
    """

    def __init__(self, env: VecEnv | gym.Env, observations: Observations, memory: EpisodeMemory | None = None) -> None:
        self.env, self.memory = env, memory
        self.n_envs = env.num_envs if isinstance(env, VecEnv) else 1
        self.normalizer = observation_normalizer(env) if isinstance(env, VecEnv) else None
        self._space: Any = env.observation_space
        self._action_shape = (-1, *(env.action_space.shape or ()))
        self._final_key = "terminal_observation" if self.normalizer is None else patches.ORIGINAL_FINAL
        self._undo = patches.nothing_to_undo
        self.is_open = False
        #: Each is shown whatever :meth:`take` returns, so that one recorder serves the bonus and the figures.
        self.listeners: list[Callable[[Recorded], None]] = []
        self.restart(observations)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listeners": []}  # a copy of a model does not take its callbacks along

    def open(self) -> None:
        """Get ready to record. Until :meth:`close`, this may change the environment."""
        self.is_open = True
        if (undo := patches.keep_final_observations(self.normalizer)) is not patches.nothing_to_undo:
            self._undo = undo

    def close(self) -> None:
        self.is_open = False
        self._undo()
        self._undo = patches.nothing_to_undo

    def restart(self, observations: Observations) -> None:
        """Begin new episodes in every environment. Call :meth:`take` first."""
        self._observations = [self._original(observations)]
        self._actions: list[np.ndarray] = []
        self._finals: dict[int, Observations] = {}
        self._lost_lives: set[int] = set()
        self._latest = self._before_latest = observations
        if self.memory is not None:
            self.memory.begin(np.arange(self.n_envs), self.observations)

    def __len__(self) -> int:
        """How many steps of each environment wait for :meth:`take`."""
        return len(self._actions)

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
            shapes = ((key, self._space[key].shape) for key in observations)  # None for a text, which no bonus reads
            return {key: np.array(observations[key]).reshape(-1, *shape) for key, shape in shapes if shape is not None}
        return observations.copy()

    def record(self, actions: np.ndarray, new_obs: Observations, dones: list[bool], infos: Any) -> int:
        """Note the step that the environments have just taken, and return how many steps now wait."""
        if True in dones:
            for env, done in enumerate(dones):
                if done:
                    final, row = infos[env].get(self._final_key), len(self) * self.n_envs + env
                    self._finals[row] = None if final is None else as_row(final)
                    if _is_lost_life(infos[env]):
                        self._lost_lives.add(row)
        self._actions.append(np.array(actions))
        self._observations.append(self._original(new_obs))
        self._before_latest, self._latest = self._latest, new_obs
        return len(self._actions)

    def take(self) -> Recorded:
        """Return the steps since the last call. There must be at least one."""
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
        for listener in self.listeners:
            listener(recorded)
        return recorded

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
