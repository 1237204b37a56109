"""What an environment's wrappers mean for the model beneath them."""

import warnings
from collections.abc import Iterator

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

CHANGING = (gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper)
# By name, since importing SB3's Monitor would load torch.
WATCHING = {
    "ExactMonitor",
    "Monitor",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
}


def layers(env: gym.Env) -> Iterator[gym.Env]:
    """Yield each wrapper from the outside in, and last the environment itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def time_limit(env: gym.Env) -> int | None:
    """Return the step at which a ``TimeLimit`` truncates an episode."""
    return min((layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)), default=None)


def changing_wrapper(env: gym.Env) -> str | None:
    """Return the name of a wrapper under which the model no longer holds."""
    return next((type(layer).__name__ for layer in layers(env) if isinstance(layer, CHANGING)), None)


def warn_of_unknown_wrappers(env: gym.Env) -> None:
    """Say so when a wrapper has its own ``step``, which may or may not leave the task as it is."""
    for layer in layers(env):
        name = type(layer).__name__
        if isinstance(layer, gym.Wrapper) and type(layer).step is not gym.Wrapper.step and name not in WATCHING:
            warnings.warn(
                f"Using the model beneath the {name} wrapper. If {name} changes rewards or transitions, that "
                "model's regret is not your task's. Give the agent mdp= to name the right model.",
                stacklevel=2,
            )
