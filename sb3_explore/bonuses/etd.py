"""Episodic novelty through temporal distance (Jiang et al., 2025)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_explore.bonuses.fields import layer_width, number, seed_setting, whole
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Encoder, predict, trainable
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.core.transitions import join, map_arrays, rows_differ, take
from sb3_explore.errors import UsageError, check_size
from sb3_explore.features.spaces import flat_size
from sb3_explore.formulas.quasimetric import contrastive_loss, distances

_STATES_AT_ONCE = 256
_MOST_VALUES_KEPT = 2**25
_KEPT_OVER_NEW = 64


class Trajectories:
    """Keeps the last ``size`` observations, each with the number of its trajectory.

    A trajectory goes on for as long as each step of an environment starts where the last one led.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._observations: Observations = None
        self._envs = self._numbers = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self._envs)

    def add(self, observations: Observations, next_observations: Observations, envs: np.ndarray) -> None:
        kept, rows = len(self._envs), len(envs)
        led_to = next_observations if self._observations is None else join([self._observations, next_observations])
        all_envs = np.concatenate([self._envs, envs])
        order = all_envs.argsort(kind="stable")
        before = np.empty_like(order)
        before[order] = np.roll(order, 1)
        before = before[kept:]
        is_first = (before >= np.arange(kept, kept + rows)) | (all_envs[before] != envs)
        is_first |= rows_differ(take(led_to, before), observations)
        numbers = np.concatenate(
            [self._numbers, np.where(is_first, self._numbers.max(initial=0) + is_first.cumsum(), 0)]
        )
        # Any other step takes the number of the last one in its environment that has a number.
        numbered = np.maximum.accumulate(np.where(numbers[order] > 0, np.arange(len(order)), 0))
        numbers[order] = numbers[order[numbered]]
        # A trajectory's first observation goes in just before the step from it.
        firsts = is_first.nonzero()[0]
        table = led_to, all_envs, numbers
        starts = take(observations, firsts), envs[firsts], numbers[kept + firsts]
        self._observations, self._envs, self._numbers = map_arrays(
            lambda old, new: np.insert(old, kept + firsts, new, axis=0)[-self._size :], table, starts
        )

    def draw(self, shape: tuple[int, ...], gamma: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots of states, and of later ones: k steps on, in proportion to gammaᵏ, within the trajectory.

        A trajectory's last state is paired with itself.
        """
        order = self._numbers.argsort(kind="stable")
        numbers = self._numbers[order]
        starts = rng.integers(len(order), size=shape)
        left = numbers.searchsorted(numbers[starts], side="right") - 1 - starts
        # The geometric law has no memory, so wrapping a draw round renormalises it over the steps that are left.
        gaps = (rng.geometric(1 - gamma, shape) - 1) % np.maximum(left, 1) + (left > 0)
        return order[starts], order[starts + gaps]

    def __getitem__(self, slots: np.ndarray) -> Observations:
        return take(self._observations, slots)

    def state_dict(self) -> dict[str, Any]:
        return {"observations": self._observations, "envs": self._envs, "numbers": self._numbers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._observations, self._envs, self._numbers = state["observations"], state["envs"], state["numbers"]


@dataclass
class _Episode:
    """The embeddings of the latest distinct states, oldest first, and the number of each state by its key."""

    embeddings: np.ndarray
    numbers: dict[int, int] = field(default_factory=dict)
    count: int = 0


class DistanceMemory(EpisodeMemory):
    """Gives the least distance to s′ from the episode's last ``size`` distinct states.

    A state that is among them is at distance 0, and is spared the network.
    """

    def __init__(self, n_envs: int, bonus: "ETD") -> None:
        self._size = bonus.memory_size
        self._embed: Callable[[Observations], np.ndarray] = bonus.embed
        self._keys: Callable[[Observations], list[int]] = bonus.keys
        self._episodes: list[Any] = [None] * n_envs

    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        for env, key, embedding in zip(envs, self._keys(observations), self._embed(observations), strict=True):
            self._episodes[env] = _Episode(embedding[None], {key: 0}, 1)

    def visit(self, step: Transitions) -> np.ndarray:
        return self.visit_all(step, np.zeros((1, len(step)), bool), step.next_observations)

    def visit_all(self, steps: Transitions, dones: np.ndarray, starts: Observations) -> np.ndarray:
        n_envs, ended = dones.shape[1], dones.ravel().nonzero()[0]
        firsts = {}
        if len(ended):
            first = take(starts, ended)
            firsts = dict(zip(ended.tolist(), zip(self._keys(first), self._embed(first), strict=True), strict=True))
        # First find the new states, so that one pass embeds them all.
        new_rows: list[int] = []
        stretches: dict[int, tuple[_Episode, list[int]]] = {}
        for row, key in enumerate(self._keys(steps.next_observations)):
            episode = self._episodes[row % n_envs]
            if episode.numbers.get(key, -np.inf) < episode.count - self._size:
                episode.numbers[key], episode.count = episode.count, episode.count + 1
                stretches.setdefault(id(episode), (episode, []))[1].append(len(new_rows))
                new_rows.append(row)
            if row in firsts:
                self._episodes[row % n_envs] = _Episode(firsts[row][1][None], {firsts[row][0]: 0}, 1)
        factors, rows = np.zeros(len(steps)), np.array(new_rows)
        embeddings: Any = self._embed(take(steps.next_observations, rows)) if new_rows else None
        for episode, indices in stretches.values():
            for start in range(0, len(indices), _STATES_AT_ONCE):
                part = indices[start : start + _STATES_AT_ONCE]
                factors[rows[part]] = self._score_and_add(episode, embeddings[part])
        return factors

    def _score_and_add(self, episode: _Episode, new: np.ndarray) -> np.ndarray:
        both = np.concatenate([episode.embeddings, new])
        ages = np.arange(len(both) - len(new), len(both))[:, None] - np.arange(len(both))
        episode.embeddings = both[-self._size :]
        if len(episode.numbers) > 2 * self._size:
            episode.numbers = {key: n for key, n in episode.numbers.items() if n >= episode.count - self._size}
        return distances(both, new).T.min(axis=1, where=(ages > 0) & (ages <= self._size), initial=np.inf)


@dataclass(eq=False, kw_only=True)
class ETD(LearnedBonus):
    """ξ = the least d(x, s′) over the episode's earlier states x, where d is learned to grow with the steps between.

    It is worked out when the step is collected. Each state keeps the embedding that it had then.

    :param feature_dim: how many numbers an embedding has; an even number
    :param gamma: d is learned from pairs of states that lie about 1/(1 − gamma) steps apart, or less in a short episode
    :param buffer_size: how many of the latest steps those pairs are drawn from; fewer if observations are large
    :param memory_size: how many of an episode's latest distinct states are kept
    :param seed: of the network and the pairs; derived from the model's if left out
    """

    feature_dim: int = layer_width(32)
    gamma: float = number(0.99, high=1)
    buffer_size: int = whole(32_768, 2, 10_000_000)
    memory_size: int = whole(2048, high=100_000)
    seed: int | None = seed_setting()
    net_arch: Sequence[int] = (128, 128)
    # An embedding that moves quickly makes every state look far from the episode's earlier ones.
    learning_rate: float = 2e-4
    batch_size: int | None = whole(128, 2, 2048)  # a batch compares each of its states with every other

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.feature_dim % 2:
            raise UsageError(f"feature_dim is split in halves, so it must be even, not {self.feature_dim}.")
        if self.gamma == 1:
            raise UsageError("ETD's gamma must be below 1.")
        pairs = self.batch_size or 0
        check_size("batch_size² × feature_dim", pairs, pairs, self.feature_dim, limit=500_000_000)

    def _make_networks(self) -> dict[str, nn.Module]:
        self.encoder = Encoder(self.inputs, self.net_arch, self.feature_dim + 1)  # the last output is the loss's c
        return {"encoder": self.encoder}

    def build(self) -> None:
        super().build()
        fitting = max(_MOST_VALUES_KEPT // sum(map(flat_size, self._kept_spaces())), self.batch_size or 0)
        self.trajectories = Trajectories(min(self.buffer_size, fitting))

    def _kept_spaces(self) -> list[spaces.Space]:
        space = self.observation_space
        return [space[key] for key in self.inputs.selection.spaces] if isinstance(space, spaces.Dict) else [space]

    def _kept(self, observations: Observations) -> Observations:
        selection = self.inputs.selection
        return {key: observations[key] for key in selection.spaces} if selection.is_dict else observations

    def embed(self, observations: Observations) -> np.ndarray:
        """Return the embeddings, between which ``formulas.quasimetric.distances`` measures d."""
        rows, size = len(self.inputs.selection(observations)[0]), self._rows_at_once
        if rows <= size:
            return predict(self.encoder, self.inputs(observations))[:, :-1]
        parts = (take(self._kept(observations), slice(start, start + size)) for start in range(0, rows, size))
        return np.concatenate(list(map(self.embed, parts)))

    def keys(self, observations: Observations) -> list[int]:
        """Return a number for each row. It is the same where the selected parts are."""
        return [
            hash(b"".join([x.tobytes() for x in row])) for row in zip(*self.inputs.selection(observations), strict=True)
        ]

    def make_memory(self, n_envs: int) -> EpisodeMemory:
        return DistanceMemory(n_envs, self)

    def _score(self, batch: Transitions) -> np.ndarray:
        return np.array(batch.factors())

    def _least_steps(self) -> int:
        return len(self.trajectories) // _KEPT_OVER_NEW  # since taking steps in copies all that are kept

    def _learn_from(self, steps: Transitions, size: int) -> None:
        envs = np.zeros(len(steps), np.int64) if steps.envs is None else steps.envs
        self.trajectories.add(self._kept(steps.observations), self._kept(steps.next_observations), envs)
        for slots in np.hstack(self.trajectories.draw((len(steps) // size, size), self.gamma, self.rng)):
            encoder = trainable(self.encoder)
            outputs = encoder.forward(encoder.encode(self.inputs(self.trajectories[slots])))
            loss, gradient = contrastive_loss(outputs[:size], outputs[size:])
            encoder.backward(gradient)
            encoder.step()
            self._recent_losses.append(loss)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trajectories": self.trajectories.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.trajectories.load_state_dict(state["trajectories"])
