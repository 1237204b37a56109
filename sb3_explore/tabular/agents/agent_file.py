"""A saved agent: a zip of NumPy arrays with a JSON header. Nothing in it is pickled, so loading runs no code."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError
from sb3_explore.files import check_format_version, replacing
from sb3_explore.tabular.agents.state_index import describe_space, rebuild_space

FORMAT_VERSION = 2


@dataclass
class SavedAgent:
    """The contents of a file."""

    agent: str  # the name of the class
    settings: dict[str, Any]  # the constructor's keywords, as plain data or arrays
    functions: list[str]  # the keywords that held functions, which are not saved
    spaces: list[dict[str, Any]]
    episodes_asked: int
    ends_early: bool
    env_rng: Mapping[str, Any]
    arrays: dict[str, Any]  # the history, and what was learned

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the file, adding ``.zip`` to a path without a suffix, as SB3 does."""
        tables = {name: value for name, value in self.settings.items() if isinstance(value, np.ndarray)}
        header = {"format_version": FORMAT_VERSION, **vars(self), "tables": list(tables)}
        header["settings"] = {name: value for name, value in self.settings.items() if name not in tables}
        del header["arrays"]
        with replacing(_with_suffix(path)) as draft, draft.open("wb") as file:
            np.savez_compressed(file, header=np.array(json.dumps(header)), **{**tables, **self.arrays})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "SavedAgent":
        """Read a file of this release or an earlier one."""
        source = _with_suffix(path)
        with source.open("rb") as file:
            try:
                arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
                header = json.loads(arrays.pop("header").item())
                version = header.pop("format_version")
                check_format_version(source, version, FORMAT_VERSION)
                header["settings"] |= {name: arrays.pop(name) for name in header.pop("tables")}
                saved = cls(**header, arrays=arrays)
                if version == 1:
                    _migrate_from_format_1(saved)
            except UsageError:
                raise
            except (zipfile.BadZipFile, zlib.error, EOFError, AttributeError, KeyError, TypeError, ValueError) as error:
                raise UsageError(
                    f"{source} is damaged, or is not a saved tabular or linear agent ({error})."
                ) from error
        return saved

    def check_fits(self, path: object, agent: str, env: gym.Env, keywords: Mapping[str, Any]) -> None:
        """Refuse a class, an environment or keywords that cannot take over what was learned."""
        if self.agent != agent:
            raise UsageError(f"{path} holds a {self.agent}, not a {agent}.")
        if missing := [name for name in self.functions if name not in keywords]:
            raise UsageError(f"Functions are not saved: pass {' and '.join(f'{name}=' for name in missing)} to load.")
        for name in ("horizon", "per_step", "dimension"):
            if name in keywords and keywords[name] != self.settings.get(name):
                raise UsageError(f"{name} shapes what was learned, so load cannot change it.")
        if describe_spaces(env) != self.spaces:
            saved = " and ".join(str(rebuild_space(space)) for space in self.spaces)
            raise UsageError(
                f"{path} was saved for the spaces {saved}, not {env.observation_space} and {env.action_space}."
            )


class NoEnv(gym.Env):
    """Holds the spaces of an agent that was loaded only to predict."""

    def __init__(self, descriptions: list[dict[str, Any]]) -> None:
        self.observation_space, self.action_space = map(rebuild_space, descriptions)


def describe_spaces(env: gym.Env) -> list[dict[str, Any]]:
    """Return the observation space and the action space as plain data."""
    return [describe_space(env.observation_space), describe_space(env.action_space)]


def _migrate_from_format_1(saved: SavedAgent) -> None:
    """Add what format 1 left unsaid, so that the agent plans as it did."""
    settings, arrays = saved.settings, saved.arrays
    if "feature_sums" in arrays:  # Only a linear agent has these, and it never pooled its steps.
        settings["per_step"] = True
    elif settings.get("confidence") == "bernstein" and settings["bonus_scale"] is None:
        settings["bonus_scale"] = 0.05
    if "reward_sums" in arrays:
        # Squared rewards were not kept. These are the largest that the means allow, with each reward at low or high.
        low, high = settings["reward_range"]
        weights = arrays["visits"] if "visits" in arrays else arrays["feature_sums"]
        arrays["reward_square_sums"] = (low + high) * arrays["reward_sums"] - low * high * weights


def _with_suffix(path: str | os.PathLike[str]) -> Path:
    return Path(path) if Path(path).suffix else Path(f"{path}.zip")
