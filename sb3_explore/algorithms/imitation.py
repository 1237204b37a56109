"""How PPO's agent learns from the explorer's steps: self-imitation (Oh et al., 2018) of the better episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import nlargest
from statistics import fmean, median

import numpy as np

from sb3_explore.algorithms.ppo_networks import ActorCritic, Outputs, PPOActor
from sb3_explore.algorithms.ppo_update import ActionUnits, Rows
from sb3_explore.algorithms.turns import RECENT_EPISODES, Turn, Turns, return_to_beat
from sb3_explore.core.transitions import join, map_arrays, take
from sb3_explore.formulas.returns import discounted_sum

_COLUMNS = ("inputs", "actions", "task_rewards", "discounts", "episode_starts", "masks")
# In how many of the agent's updates an episode of the explorer's is used. One that it can match may have been luck.
_USES, _USES_OF_A_FIND = 4, 16
_MOST_ROWS = 8192
# Beyond this, as with pictures, only the end of a long episode is kept.
_MOST_RUNNING_BYTES = 2**28
_EPOCHS, _BATCH_SIZE, _MOST_BATCHES = 8, 128, 32
# Nearly the plain return, since the agent's critic knows little of where the explorer goes.
_GAE_LAMBDA = 0.99


@dataclass(eq=False)
class Episode:
    turn: Turn
    rows: Rows
    uses: int = 0

    def __len__(self) -> int:
        return len(self.rows["actions"])

    def is_fresh(self, to_beat: float) -> bool:
        """Tell whether it is the explorer's, and the agent has yet to learn from it."""
        return self.turn.is_explorers and self.uses < (_USES_OF_A_FIND if self.turn.total_reward > to_beat else _USES)


class BetterEpisodes:
    """Pieces episodes together from rollouts, and keeps those that beat the agent's average."""

    def __init__(self) -> None:
        self.running: dict[int, list[Rows]] = {}
        self._episodes: list[Episode] = []

    def add_rollout(self, rows: Rows, n_envs: int, ended: Sequence[tuple[int, Turn]], latest: Sequence[float]) -> None:
        """Take in a rollout whose ``rows`` list one environment after another.

        :param ended: its turns, each with its last step
        :param latest: the agent's latest returns
        """
        rows = {name: rows[name] for name in _COLUMNS if name in rows}
        n_steps, starts = len(rows["actions"]) // n_envs, [0] * n_envs
        mean = fmean(latest[-RECENT_EPISODES:]) if latest else -math.inf

        def is_better(turn: Turn) -> bool:
            return turn.total_reward > mean and not math.isclose(turn.total_reward, mean, rel_tol=1e-6)

        def piece(env: int, end: int) -> Rows:
            return take(rows, slice(env * n_steps + starts[env], env * n_steps + end))

        for step, turn in ended:
            earlier = self.running.pop(turn.env, [])
            if is_better(turn) and (turn.is_explorers or seldom_gains(latest)):
                self._episodes.append(Episode(turn, join([*earlier, piece(turn.env, step + 1)])))
            starts[turn.env] = step + 1
        sizes: list[int] = []
        map_arrays(lambda column: sizes.append(column.nbytes), rows)
        most_pieces = math.ceil(min(_MOST_ROWS / n_steps, _MOST_RUNNING_BYTES / sum(sizes)))
        for env in (env for env, start in enumerate(starts) if start < n_steps):
            pieces = self.running.setdefault(env, [])
            pieces.append(piece(env, n_steps))
            del pieces[:-most_pieces]
        self._keep_best([episode for episode in self._episodes if is_better(episode.turn)], return_to_beat(latest))

    def _keep_best(self, episodes: list[Episode], to_beat: float) -> None:
        """Keep so many rows of fresh episodes, and as many of the others. Of equal returns, the latest stays."""
        kept, rows = [], {False: 0, True: 0}
        for episode in sorted(episodes, key=lambda episode: episode.turn.total_reward)[::-1]:
            if rows[is_fresh := episode.is_fresh(to_beat)] < _MOST_ROWS:
                kept.append(episode)
                rows[is_fresh] += len(episode)
        self._episodes = kept[::-1]

    def use(self, turns: Turns, only_fresh: bool) -> list[Episode]:
        """Return the episodes for one update. Before any find, a better episode has most likely had a better start."""
        to_beat = return_to_beat(turns.latest)
        episodes = [episode for episode in self._episodes if not only_fresh or episode.is_fresh(to_beat)]
        if only_fresh and not (turns.has_found or any(episode.turn.total_reward > to_beat for episode in episodes)):
            return []
        if only_fresh and _is_often_lucky(turns.latest):
            # Among many noisy episodes some always look like finds, and would hold the agent at the explorer's level.
            luck = min(nlargest(2, (total_reward for _, total_reward in turns.history)), default=-math.inf)
            if all(episode.turn.total_reward <= luck for episode in episodes):
                return []
        for episode in episodes:
            episode.uses += 1
        return episodes


def seldom_gains(latest: Sequence[float]) -> bool:
    """Tell whether most of the agent's latest episodes tie for the lowest return, as they do under a rare reward."""
    recent = latest[-RECENT_EPISODES:]
    return not recent or median(recent) == min(recent)


def _is_often_lucky(latest: Sequence[float]) -> bool:
    """Tell whether the agent's returns have a long upper tail. A long lower one shows starts it has yet to learn."""
    return not seldom_gains(latest) and fmean(latest) > median(latest)


def teaches_nothing(rows: Rows, latest: Sequence[float]) -> bool:
    """Tell whether the agent's own steps hold no reward to learn from. Their advantages are then the critic's noise."""
    return not np.ptp(rows["task_rewards"]) and rows["discounts"].all() and seldom_gains(latest)


def as_agents_rows(episodes: Sequence[Episode], actor: PPOActor) -> Rows:
    """Join episodes, with a column for their ``ends``. A GRU's states become those that the agent would have had.

    A lost life is an end too, as it is in a rollout.
    """
    rows = join([episode.rows for episode in episodes])
    ends = np.roll(rows["episode_starts"], -1)
    ends[np.cumsum(list(map(len, episodes))) - 1] = True
    if isinstance(rows["inputs"], tuple):
        observations, states = rows["inputs"]
        starts = np.flatnonzero(np.roll(ends, 1))
        lengths, states[starts] = np.diff(starts, append=len(ends)), 0
        for step in range(lengths.max() - 1):
            now = starts[lengths > step + 1] + step
            states[now + 1] = actor.act(take(observations, now), states[now])[2]
    return rows | {"ends": ends}


def imitation_weights(
    rewards: np.ndarray, discounts: np.ndarray, ends: np.ndarray, values: np.ndarray, gamma: float
) -> np.ndarray:
    """Return (R − V)₊: by how much each step's return beats what the agent's critic expects of that state."""
    # An episode that was cut short is taken to go on from the value of its last state.
    next_values = np.where(ends, values, np.roll(values, -1))
    return np.maximum(discounted_sum(rewards + discounts * next_values - values, ends, gamma * _GAE_LAMBDA), 0)


def imitate(
    network: ActorCritic, rows: Rows, weights: np.ndarray, max_grad_norm: float, units: ActionUnits | None
) -> None:
    """Descend on −log π(a|s), for rows that are drawn in proportion to their ``weights``. The critic stays."""
    actions = rows["actions"] if units is None else units.unit_actions(rows["actions"])
    count = min(math.ceil(_EPOCHS * len(weights) / _BATCH_SIZE), _MOST_BATCHES)
    zeros = np.zeros(_BATCH_SIZE, np.float32)
    for drawn in np.random.choice(len(weights), (count, _BATCH_SIZE), p=weights / weights.sum()):
        masks = rows["masks"][drawn] if "masks" in rows else None
        network.forward(network.encode(take(rows["inputs"], drawn), actions[drawn]), masks)
        network.backward(Outputs(zeros - 1 / _BATCH_SIZE, 0.0, zeros, None))
        network.step(max_grad_norm, value_learning_rate=0.0)
