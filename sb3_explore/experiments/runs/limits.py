"""Limits on the arrays that several settings size together, checked before any of them is allocated."""

from gymnasium import spaces

from sb3_explore.errors import check_size
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.parameters import plain_defaults
from sb3_explore.experiments.settings.rules import MAX_WEIGHTS
from sb3_explore.experiments.settings.tables import flatten

#: The numbers in one minibatch of observations, or of one layer's outputs.
MAX_BATCH_ENTRIES = 1_000_000_000


def layer_widths(settings: Settings) -> list[int]:
    """Return the width of each hidden layer that the settings name."""
    networks = (value for name, value in flatten(settings.algorithm_kwargs) if "net_arch" in name)
    return [width for widths in networks if isinstance(widths, list) for width in widths if isinstance(width, int)]


def check_frames(settings: Settings, space: spaces.Space) -> None:
    check_size("n_envs × frame_stack × the observation", settings.n_envs, settings.frame_stack, spaces.flatdim(space))


def check_arrays(settings: Settings, space: spaces.Space) -> None:
    """Refuse a rollout, a minibatch or a first layer that no machine could train on."""
    values = plain_defaults(settings.parameters()) | dict(flatten(settings.algorithm_kwargs))
    inputs, widest = spaces.flatdim(space), max(layer_widths(settings), default=64)
    if settings.traits.on_policy:
        check_size("n_steps × n_envs", values["n_steps"], settings.n_envs)
        rollout = values["n_steps"] * settings.n_envs
        name, rows = "batch_size" if "batch_size" in values else "n_steps × n_envs", values.get("batch_size", rollout)
        rows = min(rows, rollout)
    else:
        name, rows = "batch_size × n_steps", values["batch_size"] * values["n_steps"]
    check_size(f"A minibatch ({name}) × the observation", rows, inputs, limit=MAX_BATCH_ENTRIES)
    check_size(f"A minibatch ({name}) × the widest layer of net_arch", rows, widest, limit=MAX_BATCH_ENTRIES)
    if quantiles := values.get("policy_kwargs.n_quantiles"):
        check_size("batch_size × n_quantiles²", values["batch_size"], quantiles, quantiles, limit=MAX_BATCH_ENTRIES)
    # An image goes through a CNN first.
    if len(space.shape or ()) < 3 and not isinstance(space, spaces.Dict):
        check_size("The observation × the widest layer of net_arch", inputs, widest, limit=MAX_WEIGHTS)
