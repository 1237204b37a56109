"""``check_bonus`` passes sound bonuses of a user's own, and names the fault in broken ones."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore import RND, Bonus, CountBonus, EpisodeMemory, ObservationEncoder, UsageError, check_bonus
from tests.bonuses.steps import ready, steps

STATES = spaces.Discrete(12)


class Unsaved(Bonus):
    def build(self):
        self.counts = np.zeros(12)

    def score(self, batch):
        return 1 / np.sqrt(1 + self.counts[batch.observations])

    def update(self, batch):
        np.add.at(self.counts, batch.observations, 1)


class Sound(Unsaved):
    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


class Visits(EpisodeMemory):
    def __init__(self, n_envs):
        self.counts = np.zeros((n_envs, 12))

    def begin(self, envs, observations):
        self.counts[envs] = 0

    def visit(self, step):
        cells = np.arange(len(step)), step.next_observations
        self.counts[cells] += 1
        return 1 / self.counts[cells]


class Episodic(Sound):
    memory_class = Visits

    def make_memory(self, n_envs):
        return self.memory_class(n_envs)

    def score(self, batch):
        return batch.factors() * super().score(batch)


class GivesList(Sound):
    def score(self, batch):
        return super().score(batch).tolist()


class GivesColumn(Sound):
    def score(self, batch):
        return super().score(batch)[:, None]


class SqueezesOneRow(Sound):
    def score(self, batch):
        return super().score(batch).squeeze()


class GivesIntegers(Sound):
    def score(self, batch):
        return (super().score(batch) == 1).astype(int)


class InfiniteAtFirst(Sound):
    def score(self, batch):
        return np.where(self.counts[batch.observations], 1.0, np.inf)


class CountsWhileScoring(Sound):
    def score(self, batch):
        self.update(batch)
        return super().score(batch)


class ScoringSpeedsLearning(Sound):
    pace = 1

    def score(self, batch):
        self.pace += 1
        return super().score(batch)

    def update(self, batch):
        np.add.at(self.counts, batch.observations, self.pace)


class ScalesByBatch(Sound):
    def score(self, batch):
        return super().score(batch) / super().score(batch).mean()


class DrawsGlobally(Sound):
    def update(self, batch):
        super().update(batch[np.random.permutation(len(batch))])


class IgnoresSeed(Sound):
    def build(self):
        self.counts = np.random.default_rng().random(12)


class NeverLearns(Sound):
    def update(self, batch):
        pass


class WritesToBatch(Sound):
    def update(self, batch):
        super().update(batch)
        batch.actions += 1


class KeepsBatch(Unsaved):
    def build(self):
        self.seen = [np.zeros(0, int)]

    def score(self, batch):
        return 1 / (1 + np.bincount(np.concatenate(self.seen), minlength=12)[batch.observations])

    def update(self, batch):
        self.seen.append(batch.observations)


class LearnsFromOneRow(Sound):
    def update(self, batch):
        self.counts[batch.observations[0]] += 0.05


class LoadsNothing(Sound):
    def load_state_dict(self, state):
        pass


class LosesItsClock(Sound):
    updates = 0

    def update(self, batch):
        self.updates += 1
        np.add.at(self.counts, batch.observations, 1 + 1 / self.updates)


class ReadsOthersFactors(Sound):
    def score(self, batch):
        return batch.factors() * super().score(batch)


class AddsFactors(Episodic):
    def score(self, batch):
        return batch.factors() + Sound.score(self, batch)


class SharesMemory(Episodic):
    class memory_class(Visits):
        def visit(self, step):
            super().visit(step)
            return 1 / self.counts.sum(axis=0)[step.next_observations]


class ResetsEveryEnvironment(Episodic):
    class memory_class(Visits):
        def begin(self, envs, observations):
            self.counts[:] = 0


class NeverForgets(Episodic):
    class memory_class(Visits):
        def begin(self, envs, observations):
            pass


class VisitGivesColumn(Episodic):
    class memory_class(Visits):
        def visit(self, step):
            return super().visit(step)[:, None]


class LearnsInMemory(Episodic):
    def make_memory(self, n_envs):
        memory = Visits(n_envs)
        visit = memory.visit
        memory.visit = lambda step: self.update(step) or visit(step)
        return memory


@pytest.mark.parametrize("bonus", [Unsaved, Sound, Episodic])
def test_a_sound_bonus_passes(bonus):
    check_bonus(bonus, STATES)


@pytest.mark.parametrize(
    ("bonus", "promise"),
    [
        (GivesList, "one finite float a row: it gave a list"),
        (GivesColumn, r"one finite float a row: it gave shape \(24, 1\)"),
        (SqueezesOneRow, r"one finite float a row: it gave shape \(\)"),
        (GivesIntegers, "one finite float a row: it gave int"),
        (InfiniteAtFirst, "one finite float a row: it gave NaN or infinity"),
        (CountsWhileScoring, "score changes nothing: a second call"),
        (ScoringSpeedsLearning, "score changes nothing: it alters what is learned"),
        (ScalesByBatch, "no row depends on another"),
        (DrawsGlobally, "its own random stream"),
        (IgnoresSeed, "a seed repeats a run"),
        (NeverLearns, "update learns"),
        (WritesToBatch, "a batch is left as it came"),
        (KeepsBatch, "update copies what it keeps"),
        (LearnsFromOneRow, "the same pace"),
        (LoadsNothing, "all that was learned: the loaded bonus scores"),
        (LosesItsClock, "all that was learned: the loaded bonus learns"),
        (ReadsOthersFactors, "ignores episodic factors"),
        (AddsFactors, "the episodic factor times"),
        (SharesMemory, "its own memory"),
        (ResetsEveryEnvironment, "its own memory"),
        (NeverForgets, "begin forgets"),
        (VisitGivesColumn, "visit returns one finite float a row"),
        (LearnsInMemory, "only update learns"),
    ],
)
def test_a_broken_promise_is_named(bonus, promise):
    with pytest.raises(AssertionError, match=f"{bonus.__name__} breaks the promise that .*{promise}"):
        check_bonus(bonus, STATES)


class OfVectors(Bonus):
    """The manual's example in 0.6, which assumes a vector and does not say so."""

    total, steps = 0.0, 0

    def rows(self, batch):
        return batch.next_observations

    def score(self, batch):
        return np.linalg.norm(self.rows(batch) - self.total / max(self.steps, 1), axis=1)

    def update(self, batch):
        self.total, self.steps = self.total + self.rows(batch).sum(axis=0), self.steps + len(batch)


class ForgetsItsEncoder(OfVectors):
    def build(self):
        self.encoder = ObservationEncoder(self.observation_space)

    def rows(self, batch):
        return self.encoder(batch.next_observations)

    def update(self, batch):
        self.encoder.update(batch.next_observations)
        super().update(batch)

    def state_dict(self):
        return {"total": self.total, "steps": self.steps}

    def load_state_dict(self, state):
        vars(self).update(state)


class OnlyFor(ForgetsItsEncoder):
    def __init__(self, kind, error=ValueError):
        self.kind, self.error = kind, error

    state_dict = Bonus.state_dict

    def build(self):
        if not isinstance(self.observation_space, self.kind):
            raise self.error(f"It cannot read a {type(self.observation_space).__name__}.")
        super().build()


def test_a_fault_that_only_another_space_shows_is_named_with_it():
    check_bonus(ForgetsItsEncoder, spaces.Box(-1, 1, (2,)))
    with pytest.raises(AssertionError, match=r"all that was learned: .* on the observation space Dict"):
        check_bonus(ForgetsItsEncoder)


def test_a_bonus_that_assumes_vectors_passes_with_a_warning_for_each_other_space():
    with pytest.warns(UserWarning, match="OfVectors raised") as caught:
        check_bonus(OfVectors)
    assert [str(each.message).partition("observation space ")[2][:4] for each in caught] == ["Disc", "Dict"]
    assert caught[0].filename == __file__


@pytest.mark.parametrize("error", [ValueError, NotImplementedError])
@pytest.mark.parametrize("kind", [spaces.Box, spaces.Discrete, spaces.Dict])
def test_a_bonus_may_refuse_the_other_spaces(kind, error):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check_bonus(OnlyFor(kind, error))


def test_a_bonus_that_was_checked_on_no_space_does_not_pass():
    with pytest.raises(ValueError, match="cannot read a Box"):
        check_bonus(OnlyFor(spaces.MultiBinary))
    with pytest.raises(ValueError, match="cannot read a Discrete"):
        check_bonus(OnlyFor(spaces.Box), STATES)
    with pytest.raises(IndexError):
        check_bonus(Sound)


def test_learning_by_the_call_passes_only_when_declared():
    check_bonus(RND(batch_size=None), same_pace=False)
    with pytest.raises(AssertionError, match="the same pace"):
        check_bonus(RND(batch_size=None))


def test_the_given_bonus_and_space_are_left_alone():
    space, twin = spaces.Discrete(12, seed=5), spaces.Discrete(12, seed=5)
    bonus = ready(CountBonus(), space)
    bonus.update(steps([3] * 4))
    check_bonus(bonus, space)
    assert bonus.score(steps([2, 3])).tolist() == [1, 0.5]
    assert [space.sample() for _ in range(9)] == [twin.sample() for _ in range(9)]


def test_an_environment_in_place_of_its_spaces_is_named():
    with pytest.raises(UsageError, match=r"env\.observation_space"):
        check_bonus("rnd", gym.make("CartPole-v1"))
