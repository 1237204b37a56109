"""Generators of test problems. Each returns the same MDP for the same seed."""

import numpy as np

from sb3_explore.errors import check_bool, check_integer, check_number, check_size
from sb3_explore.tabular.problems.checks import check_horizon
from sb3_explore.tabular.problems.mdp import FiniteMDP, LinearMDP


def random_mdp(
    n_states: int,
    n_actions: int,
    horizon: int,
    *,
    concentration: float = 1.0,
    stationary: bool = True,
    seed: int | None = None,
) -> FiniteMDP:
    """Dirichlet transition rows, uniform rewards in [0, 1] and a uniform first state.

    :param concentration: Dirichlet's parameter; a small one puts each row's mass on a few next states
    """
    steps = () if check_bool("stationary", stationary) else (check_horizon(horizon),)
    n_states = check_integer("n_states", n_states)
    shape = (*steps, n_states, check_integer("n_actions", n_actions))
    check_size("transitions", *shape, n_states)
    rng = _generator(seed)
    transitions = _dirichlet(rng, concentration, (*shape, n_states))
    return FiniteMDP(transitions, rng.random(shape), horizon, np.full(n_states, 1 / n_states))


def combination_lock(horizon: int, n_actions: int = 2, *, decoy: float = 0.1, seed: int | None = None) -> FiniteMDP:
    """A chain of H states that gives 1 for H right actions in a row.

    A wrong action gives ``decoy`` and terminates, so a learner that is content with its first reward never opens it.
    """
    horizon, n_actions = check_horizon(horizon), check_integer("n_actions", n_actions, 2)
    check_size("horizon × states × actions", horizon, horizon, n_actions)
    decoy = check_number("decoy", decoy, 0, 1)
    outcomes = []
    for state, right in enumerate(_generator(seed).integers(n_actions, size=horizon)):
        onward = (1.0, state, 1.0, True) if state == horizon - 1 else (1.0, state + 1, 0.0, False)
        outcomes.append([[onward if action == right else (1.0, state, decoy, True)] for action in range(n_actions)])
    return FiniteMDP.from_outcomes(outcomes, horizon)


def random_linear_mdp(
    n_states: int,
    n_actions: int,
    dimension: int,
    horizon: int,
    *,
    concentration: float = 0.3,
    stationary: bool = True,
    seed: int | None = None,
) -> LinearMDP:
    """Each φ(s, a) is a Dirichlet mixture of d factors, each with its own reward and next-state distribution.

    The factors' rewards are drawn first, so one seed gives the same rewards at every S.
    """
    steps = () if check_bool("stationary", stationary) else (check_horizon(horizon),)
    n_states, dimension = check_integer("n_states", n_states), check_integer("dimension", dimension)
    shape = (n_states, check_integer("n_actions", n_actions))
    check_size("features", *shape, dimension)
    check_size("measures", *steps, n_states, dimension)
    rng = _generator(seed)
    reward_weights = rng.random((*steps, dimension))
    features = _dirichlet(rng, concentration, (*shape, dimension))
    measures = _dirichlet(rng, concentration, (*steps, dimension, n_states)).swapaxes(-1, -2)
    return LinearMDP(features, measures, reward_weights, horizon, np.full(n_states, 1 / n_states))


def linear_lock(
    n_states: int, n_actions: int, horizon: int, *, decoy: float = 0.1, seed: int | None = None
) -> LinearMDP:
    """A combination lock with d = 3, whatever S is. Half the states are alive and half are dead.

    Each live state has its own right action, which leads to a random live state and gives 1 on the last step. A wrong
    action gives ``decoy`` and leads to the dead states, which give no reward and have no way back.
    """
    n_states, n_actions = check_integer("n_states", n_states, 2), check_integer("n_actions", n_actions, 2)
    horizon = check_horizon(horizon)
    check_size("horizon × states × actions", horizon, n_states, n_actions)
    right, wrong, dead = range(3)
    alive = np.arange(n_states) < n_states // 2
    is_right = np.arange(n_actions) == _generator(seed).integers(n_actions, size=(n_states, 1))
    features = np.eye(3)[np.where(alive[:, None], np.where(is_right, right, wrong), dead)]
    to_alive, to_dead = alive / alive.sum(), ~alive / (~alive).sum()
    reward_weights = np.zeros((horizon, 3))
    reward_weights[:, wrong] = check_number("decoy", decoy, 0, 1)
    reward_weights[-1, right] = 1.0
    return LinearMDP(features, np.column_stack([to_alive, to_dead, to_dead]), reward_weights, horizon, to_alive)


def _generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else check_integer("seed", seed, 0))


def _dirichlet(rng: np.random.Generator, concentration: float, shape: tuple[int, ...]) -> np.ndarray:
    return rng.dirichlet(np.full(shape[-1], check_number("concentration", concentration, 0, above=True)), shape[:-1])
