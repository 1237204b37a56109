"""The algorithm for a task that has no preset, from its spaces and the budget."""

from numbers import Real

from gymnasium import spaces

from sb3_explore.experiments.algorithms import algorithm_class
from sb3_explore.experiments.settings.presets.observations import Task
from sb3_explore.experiments.settings.tables import Table
from sb3_explore.lookup import named_keywords

_SMALL_BUDGET = {"timesteps": 100_000, "episodes": 1_000}
# SAC would take over a quarter of an hour for more.
_LARGE_BUDGET = {"timesteps": 2_000_000, "episodes": 10_000}


def choose_learner(task: Task, given: Table) -> tuple[str, str]:
    """Return PPO, DQN or SAC, and the reason as a clause."""
    if isinstance(task.actions, spaces.Discrete):
        off_policy = "DQN"
    elif isinstance(task.actions, spaces.Box) and task.actions.is_bounded():
        off_policy = "SAC"
    else:
        return "PPO", "neither DQN nor SAC takes these actions"
    of_ppo, of_other = (given.keys() & named_keywords(algorithm_class(name)).keys() for name in ("PPO", off_policy))
    if len(of_ppo) > len(of_other):
        return "PPO", f"{off_policy} takes no {min(of_ppo - of_other)}"
    if len(of_other) > len(of_ppo):
        return off_policy, f"PPO takes no {min(of_other - of_ppo)}"
    if "gru" in str(given.get("policy")).lower():
        return "PPO", f"{off_policy} takes no policy with a memory"
    if any(isinstance(given.get(unit), Real) and given[unit] < few for unit, few in _SMALL_BUDGET.items()):
        return off_policy, "replay makes the most of a small budget"
    # Whoever gives these without an algorithm may mean PPO's: its kind of policy, or a rollout's length.
    if named := given.keys() & {"policy", "n_steps"}:
        return "PPO", f"it is the quickest, and the given {min(named)} may be meant for it"
    if task.has_goals:
        return off_policy, "the task has goals, which replay can relabel"
    if off_policy == "DQN" and task.has_grid:
        return "DQN", "it learns a small grid in the fewest steps"
    is_large = any(isinstance(given.get(unit), Real) and given[unit] > many for unit, many in _LARGE_BUDGET.items())
    if off_policy == "SAC" and not (is_large or task.has_picture):
        return "SAC", "it learns continuous actions in the fewest steps"
    return "PPO", "it is the quickest on a budget of this size"
