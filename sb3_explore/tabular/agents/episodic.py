"""What every episodic agent shares: plan, play an episode, measure its regret, update."""

import math
import os
import sys
import time
import warnings
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError, check_bool, check_integer
from sb3_explore.tabular.agents.agent_file import NoEnv, SavedAgent, describe_spaces
from sb3_explore.tabular.agents.state_index import StateIndex, is_finite, unbatch
from sb3_explore.tabular.problems import checks
from sb3_explore.tabular.problems.mdp import FiniteMDP, RegretMeter, default_horizon, truncation_step, why_no_model

if TYPE_CHECKING:
    from stable_baselines3.common.logger import Logger

SelfAgent = TypeVar("SelfAgent", bound="EpisodicAgent")
# This is the step of PCG64.jumped, which is too slow to call for each episode.
EPISODE_STRIDE = 210306068529402873165736369884012333109
STATS_WINDOW = 100  # episodes in a logged mean, as in SB3


class Episode(NamedTuple):
    """One episode of n steps."""

    states: list[Any]  # n + 1 of them, the last being None after termination
    actions: list[int]  # counted from 0
    rewards: list[float]


class Plan(Protocol):
    """A deterministic policy for one episode."""

    def act(self, step: int, state: Any) -> int: ...


@dataclass(frozen=True)
class TablePlan:
    """A plan over all the states of a finite space."""

    policy: np.ndarray  # [H, S]
    values: np.ndarray | None = None  # [H + 1, S], with rewards mapped to [0, 1]

    def act(self, step: int, state: int) -> int:
        return self.policy.item(step, state)


class EpisodicAgent(ABC):
    """An agent that fixes a policy before each episode, and learns from the episode afterwards.

    :param env: a Gymnasium environment with ``Discrete`` actions, or its id
    :param horizon: H, which by default is the environment's time limit.
    :param reward_range: bounds on a step's reward. By default the exposed model's, else (0, 1).
    :param mdp: the true model, for an environment that exposes none. It serves only to measure regret.
    :param track_regret: False saves the time of evaluating each episode's policy
    :param seed: seeds the agent and the environment
    :param verbose: 1 prints SB3's table of statistics
    :param tensorboard_log: a folder for TensorBoard's files
    """

    def __init__(
        self,
        env: gym.Env | str,
        horizon: int | None = None,
        *,
        reward_range: tuple[float, float] | None = None,
        mdp: FiniteMDP | None = None,
        track_regret: bool = True,
        seed: int | None = None,
        verbose: int = 0,
        tensorboard_log: str | os.PathLike[str] | None = None,
    ) -> None:
        self.env = as_env(env)
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        if not isinstance(self.action_space, gym.spaces.Discrete):
            raise UsageError(f"{type(self).__name__} needs Discrete actions, not {self.action_space}.")
        self.n_actions, self._first_action = int(self.action_space.n), int(self.action_space.start)
        self.horizon = checks.check_horizon(default_horizon(self.env) if horizon is None else horizon)
        if (limit := truncation_step(self.env)) and limit < self.horizon:
            warnings.warn(
                f"horizon is {self.horizon}, but the environment cuts episodes off after {limit} steps. "
                "Plans and regret still count the whole horizon.",
                stacklevel=2,
            )
        self.mdp = self._true_model(mdp)
        if reward_range is None:
            reward_range = self.mdp.reward_range if self.mdp else (0, 1)
        self.reward_range = checks.check_reward_range(reward_range)
        track_regret = check_bool("track_regret", track_regret)
        self._meter = RegretMeter(self.mdp) if self.mdp and track_regret else None
        self.seed = int(np.random.default_rng().integers(2**63)) if seed is None else check_integer("seed", seed, 0)
        self.verbose = int(verbose) if isinstance(verbose, bool) else check_integer("verbose", verbose, 0)
        self.tensorboard_log = tensorboard_log

        self.num_timesteps = 0
        self.episodes_asked = 0  # K, over all calls of learn
        self.episode_returns: list[float] = []
        self.episode_lengths: list[int] = []
        self._regret: list[float] = []
        self._ends_early = False
        self._bits = np.random.PCG64([self.seed, 1])  # The environment takes the bare seed, so the streams differ.
        self._first_bits = self._bits.state
        self._plans: dict[bool, Plan] = {}
        self._logger: Logger | None = None

    @abstractmethod
    def _encode(self, observation: Any) -> Any:
        """Return the state that plans and episodes hold for this observation."""

    @abstractmethod
    def _make_plan(self, rng: np.random.Generator, explore: bool) -> Plan:
        """Plan on the data so far. ``explore`` is False for ``predict(deterministic=True)``."""

    @abstractmethod
    def _update(self, episode: Episode) -> None:
        """Learn from an episode."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return the subclass's keywords, as plain data or arrays."""

    @abstractmethod
    def _state_dict(self) -> dict[str, np.ndarray]:
        """Return what has been learned."""

    @abstractmethod
    def _load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        """Take back what ``_state_dict`` returned."""

    @property
    def num_episodes(self) -> int:
        """The number of episodes played."""
        return len(self.episode_returns)

    @property
    def regret(self) -> np.ndarray | None:
        """The exact regret of each episode's policy. None if none is measured, and NaN for an episode that was not."""
        regret = np.array(self._regret)
        return regret if self._meter or not np.isnan(regret).all() else None

    @property
    def policy(self) -> np.ndarray:
        """The actions of the latest plan as [H, S], counted from 0. The next episode would follow them."""
        return self._table_plan().policy

    @property
    def logger(self) -> "Logger":
        """SB3's logger. It is made on first use, since importing it loads torch."""
        return self._logger or self._configure_logger(type(self).__name__)

    def set_logger(self, logger: "Logger") -> None:
        """Log to this SB3 logger, in place of ``verbose`` and ``tensorboard_log``."""
        self._logger = logger

    def learn(
        self: SelfAgent,
        total_episodes: int,
        *,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        progress_bar: bool = False,
    ) -> SelfAgent:
        """Play ``total_episodes`` more episodes, and return the agent.

        :param log_interval: episodes between two dumps of the logger
        :param tb_log_name: the name of the TensorBoard run. By default, the class's.
        :param progress_bar: show a progress bar
        """
        total_episodes = check_integer("total_episodes", total_episodes, 0)
        if log_interval is not None:
            log_interval = check_integer("log_interval", log_interval)
        progress_bar = check_bool("progress_bar", progress_bar)
        if isinstance(self.env, NoEnv):
            raise UsageError("This agent has no environment to learn in. Load it with env=.")
        if self._logger is None and (self.verbose or self.tensorboard_log):
            self._configure_logger(tb_log_name or type(self).__name__)
        self.episodes_asked = self.num_episodes + total_episodes
        self._plans.clear()  # Some bonuses depend on K.
        start_time, start_timesteps = time.perf_counter(), self.num_timesteps
        with _progress_bar(total_episodes) if progress_bar else nullcontext() as bar:
            for _ in range(total_episodes):
                self._learn_episode()
                if self._logger and log_interval and self.num_episodes % log_interval == 0:
                    self._dump_logs(time.perf_counter() - start_time, self.num_timesteps - start_timesteps)
                if bar is not None:
                    bar.update()
        return self

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Return the latest plan's action for one observation or a batch, and the ``state`` for the next call.

        :param state: holds the step index h; None is step 0. Past the horizon, the plan starts over.
        :param episode_start: where this is true, the step index returns to 0
        :param deterministic: leave out a baseline's exploration, and the adaptive bonus's retries of neglected actions
        """
        batch = unbatch(observation, self.observation_space)
        observations = [observation] if batch is None else batch
        steps = np.zeros(len(observations), dtype=int)
        for name, given in [("state", state), ("episode_start", episode_start)]:
            if given is not None and np.size(given) not in (1, len(steps)):
                raise UsageError(f"{name} has {np.size(given)} entries, for {len(steps)} observations.")
        if state is not None:
            steps[:] = np.ravel(state) % self.horizon
        if episode_start is not None:
            steps = np.where(np.ravel(episode_start), 0, steps)
        plan = self._plan(explore=not check_bool("deterministic", deterministic))
        actions = [plan.act(step, self._encode(each)) for step, each in zip(steps, observations, strict=True)]
        return np.array(actions[0] if batch is None else actions) + self._first_action, (steps + 1,)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the settings, all that was learned and the regret so far."""
        settings = {"horizon": self.horizon, "reward_range": self.reward_range, "seed": self.seed, **self._settings()}
        history = {"returns": self.episode_returns, "lengths": self.episode_lengths, "regret": self._regret}
        SavedAgent(
            agent=type(self).__name__,
            settings={name: value for name, value in settings.items() if not callable(value)},
            functions=[name for name, value in settings.items() if callable(value)],
            spaces=describe_spaces(self.env),
            episodes_asked=self.episodes_asked,
            ends_early=self._ends_early,
            env_rng=self.env.np_random.bit_generator.state,
            arrays={**history, **self._state_dict()},
        ).write(path)

    @classmethod
    def load(
        cls: type[SelfAgent], path: str | os.PathLike[str], env: gym.Env | str | None = None, **kwargs: Any
    ) -> SelfAgent:
        """Load an agent. With ``env``, it goes on learning exactly as the saved one would have.

        :param kwargs: keywords of the constructor. Functions are not saved, and must be given again.
        """
        saved = SavedAgent.read(path)
        env = NoEnv(saved.spaces) if env is None else as_env(env)
        saved.check_fits(path, cls.__name__, env, kwargs)
        agent, arrays = cls(env, **{**saved.settings, **kwargs}), saved.arrays
        agent._load_state_dict(arrays)
        agent.episode_returns, agent.episode_lengths = arrays["returns"].tolist(), arrays["lengths"].tolist()
        agent.num_timesteps = sum(agent.episode_lengths)
        agent._regret = arrays["regret"].tolist()
        agent.episodes_asked, agent._ends_early = saved.episodes_asked, saved.ends_early
        env.np_random = np.random.default_rng(agent.seed)
        if "seed" not in kwargs:
            env.np_random.bit_generator.state = saved.env_rng
        return agent

    def _true_model(self, mdp: FiniteMDP | None) -> FiniteMDP | None:
        if mdp is None:
            return None if why_no_model(self.env) else FiniteMDP.from_env(self.env, self.horizon)
        n_states = StateIndex(self.observation_space).n_states if is_finite(self.observation_space) else 0
        if (mdp.n_states, mdp.n_actions) != (n_states, self.n_actions):
            raise UsageError(
                f"mdp has {mdp.n_states} states and {mdp.n_actions} actions, "
                f"but the environment's spaces are {self.observation_space} and {self.action_space}."
            )
        return mdp.with_horizon(self.horizon)

    def _plan(self, explore: bool = True) -> Plan:
        if explore not in self._plans:
            # Each episode has its own stretch of random numbers, so predict, save and load never change a run.
            self._bits.state = self._first_bits
            self._bits.advance(self.num_episodes * EPISODE_STRIDE)
            self._plans[explore] = self._make_plan(np.random.Generator(self._bits), explore)
        return self._plans[explore]

    def _learn_episode(self) -> None:
        episode = self._play(self._plan())
        regret = self._meter(self.policy) if self._meter else math.nan
        self._update(episode)
        self._plans.clear()
        self._ends_early |= episode.states[-1] is None and len(episode.actions) < self.horizon
        self._regret.append(regret)
        self.episode_returns.append(sum(episode.rewards))
        self.episode_lengths.append(len(episode.actions))
        self.num_timesteps += len(episode.actions)

    def _play(self, plan: Plan) -> Episode:
        low, high = checks.with_margin(self.reward_range)
        observation, _ = self.env.reset(seed=None if self.num_episodes else self.seed)
        states, actions, rewards = episode = Episode([self._encode(observation)], [], [])
        for step in range(self.horizon):
            action = plan.act(step, states[-1])
            observation, raw_reward, terminated, truncated, _ = self.env.step(action + self._first_action)
            reward = float(raw_reward)
            if not low <= reward <= high:
                raise UsageError(
                    f"The environment gave a reward of {reward}, outside reward_range={self.reward_range}. "
                    "Give the agent a reward_range that holds every reward."
                )
            states.append(None if terminated else self._encode(observation))
            actions.append(action)
            rewards.append(reward)
            if terminated or truncated:
                break
        return episode

    def _unit_range(self) -> tuple[float, float]:
        """Return the reward that maps to 0, and the width that maps to 1."""
        low, high = self.reward_range
        if self._ends_early:  # Steps after termination give 0, and optimism must cover them too.
            low, high = min(low, 0.0), max(high, 0.0)
        return low, high - low

    def _to_unit(self, rewards: Any) -> Any:
        """Map rewards to [0, 1], where the formulas are written."""
        low, width = self._unit_range()
        return (rewards - low) / width

    def _unit_square_sums(self, weights: np.ndarray, sums: np.ndarray, square_sums: np.ndarray) -> np.ndarray:
        """Return Σw·u² for the rewards u that are mapped to [0, 1], given Σw, Σw·r and Σw·r²."""
        low, width = self._unit_range()
        return (square_sums - 2 * low * sums + low**2 * weights) / width**2

    def _from_unit(self, values: Any, steps_left: Any) -> Any:
        """Map values over this many steps back to the environment's units."""
        low, width = self._unit_range()
        return values * width + low * steps_left

    def _table_plan(self) -> TablePlan:
        plan = self._plan()
        if not isinstance(plan, TablePlan):
            raise UsageError(f"The states of {self.observation_space} are not listed. Use q_values(observation, step).")
        return plan

    def _planned_values(self) -> np.ndarray:
        return self._from_unit(self._table_plan().values, np.arange(self.horizon, -1, -1)[:, None])

    def _known_rewards(self, rewards: Any, n_states: int) -> np.ndarray | None:
        if rewards is None:
            return None
        table = checks.as_finite_array("rewards", rewards)
        checks.check_shape("rewards", table, "S, A", (n_states, self.n_actions), self.horizon)
        checks.check_rewards(table, self.reward_range)
        return table

    def _configure_logger(self, tb_log_name: str) -> "Logger":
        from stable_baselines3.common.utils import configure_logger

        folder = None if self.tensorboard_log is None else str(self.tensorboard_log)
        self._logger = configure_logger(self.verbose, folder, tb_log_name, reset_num_timesteps=not self.num_episodes)
        return self._logger

    def _dump_logs(self, seconds: float, timesteps: int) -> None:
        record = self.logger.record
        record("rollout/ep_rew_mean", float(np.mean(self.episode_returns[-STATS_WINDOW:])))
        record("rollout/ep_len_mean", float(np.mean(self.episode_lengths[-STATS_WINDOW:])))
        if self._meter:
            record("regret/ep_mean", float(np.nanmean(self._regret[-STATS_WINDOW:])))
            record("regret/cumulative", float(np.nansum(self._regret)))
        # A coarse clock can show no time passing. SB3 guards its division in the same way.
        record("time/fps", int(timesteps / max(seconds, sys.float_info.epsilon)))
        record("time/episodes", self.num_episodes, exclude="tensorboard")
        record("time/time_elapsed", int(seconds), exclude="tensorboard")
        record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)


def _progress_bar(total_episodes: int) -> Any:
    from stable_baselines3.common.callbacks import tqdm  # SB3's own bar, imported late since it loads torch

    return tqdm(total=total_episodes, unit="episode")


def as_env(env: Any) -> gym.Env:
    """Return the environment, making it if it is an id."""
    if isinstance(env, str):
        return gym.make(env)
    if not isinstance(env, gym.Env):
        hint = " Pass mdp.make_env()." if isinstance(env, FiniteMDP) else ""
        raise UsageError(f"env must be a single Gymnasium environment or its id, not a {type(env).__name__}.{hint}")
    return env
