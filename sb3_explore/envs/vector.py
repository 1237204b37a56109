"""Stepping environments in this process. On a simple task, ``DummyVecEnv``'s deep copies cost more than the step."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

_IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


def step_in_process(venv: DummyVecEnv) -> VecEnvStepReturn:
    """Do what ``DummyVecEnv.step_wait`` does, with a deep copy only of an info that needs one."""
    rows: dict[Any, np.ndarray] = venv.buf_obs
    infos, actions = [], venv.actions
    for index, env in enumerate(venv.envs):
        observation, venv.buf_rews[index], terminated, truncated, info = env.step(actions[index])
        venv.buf_infos[index] = info
        venv.buf_dones[index] = done = terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = observation
        infos.append(info.copy() if _IMMUTABLE.issuperset(map(type, info.values())) else _copied(info))
        if done:
            observation, venv.reset_infos[index] = env.reset()
        for key, array in rows.items():
            array[index] = observation if key is None else observation[key]
    if None in rows:
        copies: Any = rows[None].copy()
    else:
        copies = dict_to_obs(venv.observation_space, {key: array.copy() for key, array in rows.items()})
    return copies, venv.buf_rews.copy(), venv.buf_dones.copy(), infos


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: item if type(item) in _IMMUTABLE else _copied(item) for key, item in value.items()}
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)


class DirectVecEnv(DummyVecEnv):
    step_wait = step_in_process
