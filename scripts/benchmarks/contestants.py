"""The learners that race, at equal settings on MountainCar."""

from importlib import import_module
from typing import Any

ENV = "MountainCar-v0"
# The shapes of the presets' loops, with only what every peer offers; and then SB3's own defaults.
WORKLOADS: dict[str, dict[str, Any]] = {
    "DQN": {
        "learning_rate": 6e-3,
        "batch_size": 64,
        "train_freq": 32,
        "gradient_steps": 8,
        "n_steps": 3,
        "tau": 0.25,
        "target_update_interval": 32,
        "buffer_size": 100_000,
        "exploration_initial_eps": 0.005,
        "exploration_final_eps": 0.005,
    },
    "PPO": {"n_envs": 16, "n_steps": 32, "batch_size": 128, "n_epochs": 10, "ent_coef": 0.01},
    "DQN, SB3's defaults": {"exploration_initial_eps": 0.05},
    "PPO, SB3's defaults": {},
}
STEPS_A_TURN = {"DQN": 960, "PPO": 2048}


def make(workload: str, name: str, changes: dict[str, Any]) -> tuple[Any, Any, int]:
    """Return a model, its callback, and the steps of one turn."""
    from stable_baselines3.common.env_util import make_vec_env
    from torch import nn

    algorithm, settings = workload[:3], WORKLOADS[workload] | changes
    n_envs = settings.pop("n_envs", 1)
    env = make_vec_env(ENV, n_envs) if n_envs > 1 else ENV
    head_start = settings.pop("head_start", 0)
    settings |= {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [64, 64]}}
    bonus = {"counts": "tabular", "RND": "rnd"}.get(name.partition(", ")[2])
    callback = None
    if workload == "PPO":
        settings["policy_kwargs"]["activation_fn"] = import_module("jax.nn").relu if name == "SBX" else nn.ReLU
    if name == "SBX":
        import sbx

        model = getattr(sbx, algorithm)("MlpPolicy", env, **settings)
    elif name.startswith("ours"):
        from sb3_explore import BonusDQN, DualCriticPPO

        model = {"DQN": BonusDQN, "PPO": DualCriticPPO}[algorithm]("MlpPolicy", env, bonus=bonus, **settings)
    else:
        import stable_baselines3

        model = getattr(stable_baselines3, algorithm)("MlpPolicy", env, **settings)
        if name.startswith("callback"):
            from sb3_explore import BonusCallback

            callback = BonusCallback(bonus or "")
        elif "RLeXplore" in name:
            from benchmarks.rlexplore import RLeXploreRND

            callback = RLeXploreRND(make_vec_env(ENV, n_envs))
    if head_start:
        model.learn(head_start * 4 * STEPS_A_TURN[algorithm])
    return model, callback, STEPS_A_TURN[algorithm]
