"""Visit counts under tile coding (Sutton, 1996), for observations of any size and unit."""

import math
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_explore.bonuses.episodic_count import MOST_VISITED
from sb3_explore.bonuses.fields import CheckedBonus, number, seed_setting, whole
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.core.bonus import derive_seed
from sb3_explore.core.migrations import upgraded
from sb3_explore.core.transitions import take, take_whole_batches
from sb3_explore.errors import check_size
from sb3_explore.features.channels import ChannelStatistics, flat_floats
from sb3_explore.features.inputs import Categories, Codes
from sb3_explore.features.spaces import Select, ShiftedSelection, flat_size, is_code_grid, is_picture
from sb3_explore.formulas import scalar

#: How many directions each tiling cuts. Few generalise in many dimensions, and many tell discrete states apart.
DIRECTIONS = (2, 2, 3, 3, 4, 4, 6, 8)
#: A tiling's cells are hashed to 2¹⁸ slots.
SLOT_BITS = 18
# The grid is laid anew once its scale is off by this share of what it should be.
_TOLERANCE = 1.0
# Or once it all but ignores channels that make up this share of the variance.
_MOST_NEGLECTED = 0.02
# A value this many deviations out is an outlier. The grid ignores a channel's outliers up to this share of the steps.
_OUTLIER_DEVIATIONS = 10.0
_MOST_OUTLIERS = 0.01
_VALUES_AT_ONCE = 2**17
_ROWS_AT_ONCE = 2048
_FEW_CHANNELS = 32
_FIRST_BATCH = 64
_MOST_KNOWN_VALUES = 2**16
# The statistics wait for this many, since a small batch costs them as much as a large one.
_VALUES_PENDING = 2**12
_SLOT_MASK = np.array(2**SLOT_BITS - 1)
_STORED = ("directions", "offsets", "hashes", "statistics", "centre", "gain", "pending", "usual", "outliers", "rest")
_MEAN = np.full(len(DIRECTIONS), 1 / len(DIRECTIONS), np.float32)


class Tiles:
    """Maps each observation to one slot in each tiling, on a grid that fits itself to the observations' units.

    Channels of noise are left out, and so are constants of the episode. Neither says where the agent has got to.

    :param width: of a tile, in standard deviations of the observations along its direction
    """

    def __init__(self, selection: ShiftedSelection, width: float, rng: np.random.Generator) -> None:
        self._selection, self._width = selection, width
        channels, directions = self._choose_coders(reads_residues=True), sum(DIRECTIONS)
        check_size("The observation × the tilings' directions", channels, directions)
        self._directions = rng.standard_normal((channels, directions), dtype=np.float32)
        self._offsets = rng.random((1, directions), dtype=np.float32)
        # Column k hashes tiling k's own coordinates. Doubles hold the sums exactly.
        multipliers = rng.integers(2**SLOT_BITS, size=(directions, 1)) | 1
        self._hashes = np.eye(len(DIRECTIONS)).repeat(DIRECTIONS, axis=0) * multipliers
        self._statistics = np.zeros((ChannelStatistics.ROWS, channels))
        #: Steps that the statistics have yet to take in, each as [s or s′, rows, channels].
        self._pending: list[np.ndarray] = []
        self._pending_rows = 0
        #: Each channel's centre, gain and whether it is a number, as of the last check; and its outliers since.
        self._usual: tuple[np.ndarray, ...] | None = None
        self._outliers: Any = 0
        #: The value of each channel that had never varied when the grid was laid; NaN for the others.
        self._rest: Any = np.nan
        self._lay(np.zeros(channels, np.float32), np.ones(channels, np.float32))

    def _choose_coders(self, reads_residues: bool) -> int:
        """Return how many channels they give."""
        self._reads_residues, channels = reads_residues, 0
        self._coders: list[Any] = []
        for part in self._selection.spaces.values():
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
                self._coders.append(Categories(part, reads_residues))
            else:
                self._coders.append(Codes(part) if is_code_grid(part) else flat_floats)
            channels += flat_size(part) if self._coders[-1] is flat_floats else self._coders[-1].shape[0]
        self._rows_at_once = min(max(_VALUES_AT_ONCE // channels, 1), _ROWS_AT_ONCE)
        return channels

    def _lay(self, centre: np.ndarray, gain: np.ndarray) -> None:
        self._centre, self._gain = centre, gain
        self._projection = (self._directions * (gain / self._width)[:, None]).astype(np.float32)
        # NumPy adds arrays of one shape several times as fast as it broadcasts a short row.
        first_slots = np.arange(len(DIRECTIONS)) << SLOT_BITS
        self._repeated = [np.tile(row, (self._rows_at_once, 1)) for row in (centre, self._offsets, first_slots)]
        # A category's values recur, and looking one up is far quicker than projecting its one-hot row.
        part, *others = self._selection.spaces.values()
        self._known_slots: np.ndarray | None = None
        if isinstance(part, spaces.Discrete) and not others and part.n <= _MOST_KNOWN_VALUES:
            self._known_slots, self._first_value = np.full((part.n, len(DIRECTIONS)), -1), part.start

    def _in_parts(self, observations: Observations) -> Iterable[np.ndarray]:
        """Give the channels of some rows at a time, so that a rollout of pictures is never held as floats."""
        arrays, size = self._selection(observations), self._rows_at_once
        if len(arrays[0]) <= size:
            return [self._channels(arrays)]
        starts = range(0, len(arrays[0]), size)
        return (self._channels([array[start : start + size] for array in arrays]) for start in starts)

    def _channels(self, arrays: list[np.ndarray]) -> np.ndarray:
        if len(arrays) == 1:
            return self._coders[0](arrays[0])
        return np.concatenate([coder(array) for coder, array in zip(self._coders, arrays, strict=True)], axis=1)

    def __call__(self, observations: Observations) -> np.ndarray:
        """Return [rows, tilings]. No two tilings share a slot."""
        if self._known_slots is None:
            return self._find_slots(observations)
        values = self._selection(observations)[0].astype(np.intp).ravel() - self._first_value
        slots = self._known_slots.take(values, axis=0)
        if len(new := (slots[:, 0] < 0).nonzero()[0]):
            slots[new] = self._known_slots[values[new]] = self._find_slots(take(observations, new))
        return slots

    def _find_slots(self, observations: Observations) -> np.ndarray:
        parts = list(map(self._slots, self._in_parts(observations)))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _slots(self, rows: np.ndarray) -> np.ndarray:
        (centre, offsets, first_slots), count = self._repeated, len(rows)
        coordinates = (rows - centre[:count]).dot(self._projection)
        coordinates += offsets[:count]
        sums = np.floor(coordinates, out=coordinates).astype(np.float64).dot(self._hashes)
        if not math.isfinite(np.vdot(sums, sums)):
            raise FloatingPointError("The environment returned an observation that is not finite, and is in no tile.")
        slots = sums.astype(np.int64)
        slots &= _SLOT_MASK
        slots += first_slots[:count]
        return slots

    @property
    def steps_fitted(self) -> int:
        return ChannelStatistics.count_in(self._statistics) + self._pending_rows

    def fit(self, observations: Observations, next_observations: Observations) -> bool:
        """Take in some steps, and tell whether the grid was laid anew. That happens once, at most, as they double."""
        self._selection.fix_origins(observations)
        statistics = ChannelStatistics(self._statistics)
        before = self.steps_fitted
        for pair in zip(self._in_parts(observations), self._in_parts(next_observations), strict=True):
            self._pending.append(np.array(pair))
            self._pending_rows += len(pair[0])
            if self._pending_rows * len(self._gain) >= _VALUES_PENDING:
                self._take_in_pending(statistics)
        if self.steps_fitted.bit_length() == before.bit_length():
            return False
        self._take_in_pending(statistics)
        return self._check_grid(statistics, is_first=not before)

    def _take_in_pending(self, statistics: ChannelStatistics) -> None:
        if not self._pending:
            return
        steps = np.concatenate(self._pending, axis=1)
        self._pending, self._pending_rows = [], 0
        if steps.shape[2] < _FEW_CHANNELS:  # NumPy is many times slower along a short last axis
            steps = np.ascontiguousarray(steps.transpose(0, 2, 1)).transpose(0, 2, 1)
        if self._usual is not None and not all(map(is_picture, self._selection.spaces.values())):
            # One odd reading would otherwise set its channel's scale, and with it the whole grid's. Pixels have none.
            centre, gain, is_number = self._usual
            is_outlier = np.where(
                is_number, np.abs(steps - centre) * gain > _OUTLIER_DEVIATIONS, steps * steps != steps
            )
            if is_outlier.any():
                self._outliers = self._outliers + is_outlier[1].sum(axis=0)
                steps = np.where(is_outlier & (self._outliers <= _MOST_OUTLIERS * statistics.count), centre, steps)
        statistics.update(steps[1], steps[1] - steps[0])

    def _check_grid(self, statistics: ChannelStatistics, is_first: bool) -> bool:
        """Mend the grid if it is off, and tell whether it had to be laid anew."""
        (centre, gain), variance = statistics.centre_and_gain(), statistics.variance
        self._usual, self._outliers = (centre, gain, statistics.is_number), 0
        if variance.dot(is_state := ~(statistics.is_noise() | statistics.is_constant_in_episode())):
            gain = gain * is_state
        gain = _normalized(gain, variance)
        if not is_first and not _is_off(self._gain, gain, variance):
            return False
        has_woken = ~np.isnan(self._rest) & statistics.is_number & (variance > 0)
        others = variance * ~has_woken
        if has_woken.any() and others.any() and not _is_off(self._gain, _normalized(gain, others), others):
            self._admit(has_woken, gain)
            return False
        self._rest = np.where(variance > 0, np.nan, statistics.table[1])
        self._lay(centre, gain)
        return True

    def _admit(self, channels: np.ndarray, gain: np.ndarray) -> None:
        """Give channels that lay still their gain around the value that they had, so that no earlier state moves."""
        centre = np.where(channels, self._rest, self._centre).astype(np.float32)
        self._offsets = self._offsets + (centre - self._centre).dot(self._projection)
        self._rest = np.where(channels, np.nan, self._rest)
        self._lay(centre, np.where(channels, gain, self._gain))

    def state_dict(self) -> dict[str, Any]:
        # The seed alone would not do: NumPy may draw other numbers from it in a later release.
        state = {name: getattr(self, f"_{name}") for name in _STORED}
        return deepcopy(state | {"reads_residues": self._reads_residues, "origins": self._selection.origins})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = deepcopy(upgraded("Tiles", state))
        vars(self).update({f"_{name}": state[name] for name in _STORED})
        self._pending_rows = sum(steps.shape[1] for steps in self._pending)
        self._selection.origins = state["origins"]
        self._choose_coders(state["reads_residues"])
        self._lay(self._centre, self._gain)


def _normalized(gain: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Scale the gains so that the channels' variances sum to 1."""
    return gain / np.sqrt(variance.dot(np.square(gain, dtype=np.float64)) or 1)


def _is_off(gain: np.ndarray, wanted: np.ndarray, variance: np.ndarray) -> bool:
    is_neglected = variance.dot(np.square(wanted) * (gain < wanted / 4)) > _MOST_NEGLECTED
    return bool(is_neglected or variance.dot(np.square(wanted - gain)) > _TOLERANCE**2)


class TileMemory(EpisodeMemory):
    """Gives the share of a step's tiles that are new to its episode, raised so that it is ``floor`` at least."""

    def __init__(self, n_envs: int, tiles: Tiles, floor: float) -> None:
        self._tiles, self._floor = tiles, floor
        self._visited: list[set[int]] = [set() for _ in range(n_envs)]

    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        for env, slots in zip(envs, self._tiles(observations).tolist(), strict=True):
            self._visited[env] = set(slots)

    def visit(self, step: Transitions) -> np.ndarray:
        return self.visit_all(step, np.zeros((1, len(step)), bool), step.next_observations)

    def visit_all(self, steps: Transitions, dones: np.ndarray, starts: Observations) -> np.ndarray:
        ended, n_envs, new = dones.ravel().nonzero()[0], dones.shape[1], []
        firsts = dict(zip(ended.tolist(), self._tiles(take(starts, ended)).tolist(), strict=True)) if len(ended) else {}
        for row, slots in enumerate(self._tiles(steps.next_observations).tolist()):
            visited = self._visited[row % n_envs]
            if (before := len(visited)) >= MOST_VISITED:
                visited.clear()
                before = 0
            visited.update(slots)
            new.append(len(visited) - before)
            if row in firsts:
                self._visited[row % n_envs] = set(firsts[row])
        return self._floor + (1 - self._floor) / len(DIRECTIONS) * np.array(new)


@dataclass(eq=False, kw_only=True)
class TileCount(CheckedBonus):
    """ξ = the mean of (n + 1)^−power over the tiles of s′, where n counts a tile's visits, times an episodic factor.

    That factor is 1 if all these tiles are new to the episode, and falls to ``floor`` if none is.

    :param width: of a tile, in standard deviations of the observations
    :param power: how quickly a tile's bonus fades
    :param floor: 1 leaves the episodic factor out
    :param select: the indices or Dict keys that count as novel
    :param batch_size: steps are counted once there are so many, and the first ones 64 at a time
    :param seed: of the tilings; derived from the model's if left out
    """

    width: float = number(0.2, above=True)
    power: float = number(0.75)
    floor: float = number(0.25, high=1)
    select: Select = None
    batch_size: int = whole(256, high=1_000_000)
    seed: int | None = seed_setting()

    def build(self) -> None:
        rng = np.random.default_rng(derive_seed(self.seed, stream=0))
        self.tiles = Tiles(ShiftedSelection(self.observation_space, self.select), self.width, rng)
        self.counts = np.zeros(len(DIRECTIONS) << SLOT_BITS, np.float32)
        self._waiting: list[Transitions] = []

    def make_memory(self, n_envs: int) -> EpisodeMemory:
        return TileMemory(n_envs, self.tiles, self.floor)

    def score(self, batch: Transitions) -> np.ndarray:
        self._require_setup()
        visits = self.counts.take(self.tiles(batch.next_observations))
        visits += scalar(1)
        return np.power(visits, scalar(-self.power), out=visits).dot(_MEAN) * batch.factors()

    @property
    def _next_batch_size(self) -> int:
        """The first batches are small, since the tiles know no units until they have had one."""
        return self.batch_size if self.tiles.steps_fitted >= self.batch_size else min(self.batch_size, _FIRST_BATCH)

    @property
    def steps_until_change(self) -> int:  # type: ignore[override]
        return self._next_batch_size - sum(map(len, self._waiting))

    def update(self, batch: Transitions) -> None:
        self._require_setup()
        if len(batch) and (steps := take_whole_batches(self._waiting, batch, self._next_batch_size)) is not None:
            if self.tiles.fit(steps.observations, steps.next_observations):
                self.counts.fill(0)
            np.add.at(self.counts, self.tiles(steps.next_observations).ravel(), np.float32(1))

    def state_dict(self) -> dict[str, Any]:
        slots = (self.counts > 0).nonzero()[0].astype(np.int32)
        waiting = [asdict(batch) for batch in self._waiting]
        return {"tiles": self.tiles.state_dict(), "slots": slots, "counts": self.counts[slots], "waiting": waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tiles.load_state_dict(state["tiles"])
        self.counts.fill(0)
        self.counts[state["slots"]] = state["counts"]
        self._waiting = [Transitions(**fields) for fields in state["waiting"]]
