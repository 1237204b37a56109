"""``DummyVecEnv`` with cheaper copies. On a simple task, its two ``deepcopy`` calls cost more than the step."""

from copy import deepcopy
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs
from stable_baselines3.common.vec_env.util import dict_to_obs

_IMMUTABLE = frozenset({bool, int, float, str})


class _Infos(list[dict[str, Any]]):
    def __deepcopy__(self, memo: dict[int, Any]) -> list[dict[str, Any]]:
        return [
            dict(info) if _IMMUTABLE.issuperset(map(type, info.values())) else deepcopy(info, memo) for info in self
        ]


class DirectVecEnv(DummyVecEnv):
    def __init__(self, env_fns: list[Any]) -> None:
        super().__init__(env_fns)
        self.buf_infos = _Infos(self.buf_infos)

    def _obs_from_buf(self) -> VecEnvObs:
        return dict_to_obs(self.observation_space, {key: rows.copy() for key, rows in self.buf_obs.items()})
