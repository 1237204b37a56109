"""The twelve algorithms, by name."""

from sb3_explore.errors import choose
from sb3_explore.lookup import import_object

ALGORITHMS = {
    "DQN": "sb3_explore:BonusDQN",
    "PPO": "sb3_explore:DualCriticPPO",
    **{name: f"stable_baselines3:{name}" for name in ("A2C", "SAC", "TD3", "DDPG")},
    **{name: f"sb3_contrib:{name}" for name in ("TRPO", "MaskablePPO", "RecurrentPPO", "QRDQN", "TQC", "CrossQ")},
}
#: These take ``bonus=``. The others get a ``BonusCallback``.
WITH_OWN_BONUS = ("DQN", "PPO")
ON_POLICY = ("PPO", "A2C", "TRPO", "MaskablePPO", "RecurrentPPO")


def algorithm_name(name: str) -> str:
    return choose("algorithm", str(name).replace("-", "").replace("_", ""), ALGORITHMS)


def algorithm_class(name: str) -> type:
    return import_object(ALGORITHMS[name])
