"""The twelve algorithms, by name, and their traits."""

from dataclasses import dataclass
from typing import Any

from sb3_explore.errors import UsageError, choose
from sb3_explore.lookup import import_object, is_import_path


@dataclass(frozen=True)
class Traits:
    """What a run must know of an algorithm. Ask these, and never compare names.

    :param path: the import path of its class
    :param takes_bonus: it takes ``bonus=``. The others get a ``BonusCallback``.
    :param deterministic: it learns a greedy or deterministic policy, and adds noise only to explore
    :param uses_masks: it reads the environment's ``action_masks``
    :param schedules_entropy: ``ent_coef`` may be a schedule
    :param policy_suffix: how the names of its policies end, after ``Mlp``, ``Cnn`` or ``MultiInput``
    """

    path: str
    on_policy: bool = False
    takes_bonus: bool = False
    deterministic: bool = False
    epsilon_greedy: bool = False
    uses_masks: bool = False
    schedules_entropy: bool = False
    policy_suffix: str = "Policy"


ALGORITHMS = {
    "DQN": Traits("sb3_explore:BonusDQN", takes_bonus=True, deterministic=True, epsilon_greedy=True),
    "PPO": Traits("sb3_explore:DualCriticPPO", on_policy=True, takes_bonus=True, schedules_entropy=True),
    "SAC": Traits("sb3_explore:BonusSAC", takes_bonus=True),
    "A2C": Traits("stable_baselines3:A2C", on_policy=True),
    "TD3": Traits("stable_baselines3:TD3", deterministic=True),
    "DDPG": Traits("stable_baselines3:DDPG", deterministic=True),
    "TRPO": Traits("sb3_contrib:TRPO", on_policy=True),
    "MaskablePPO": Traits("sb3_contrib:MaskablePPO", on_policy=True, uses_masks=True),
    "RecurrentPPO": Traits("sb3_contrib:RecurrentPPO", on_policy=True, policy_suffix="LstmPolicy"),
    "QRDQN": Traits("sb3_contrib:QRDQN", deterministic=True, epsilon_greedy=True),
    "TQC": Traits("sb3_contrib:TQC"),
    "CrossQ": Traits("sb3_contrib:CrossQ"),
}


def algorithm_name(name: str) -> str:
    return choose("algorithm", str(name).replace("-", "").replace("_", ""), ALGORITHMS)


def algorithm_class(name: str) -> Any:
    return import_object(ALGORITHMS[name].path)


def policy_class(algorithm: str, policy: str | type | None, inputs: str = "Mlp") -> type:
    """Return the policy with this name or import path.

    :param inputs: ``"Mlp"``, ``"Cnn"`` or ``"MultiInput"``, which picks SB3's own if no policy is named
    """
    if isinstance(policy, type):
        return policy
    name = str(policy or inputs + ALGORITHMS[algorithm].policy_suffix)
    if not is_import_path(name):
        aliases = algorithm_class(algorithm).policy_aliases
        return aliases[choose("policy", name, aliases)]
    if not isinstance(found := import_object(name), type):
        raise UsageError(f"policy must name a class, not {name!r}.")
    return found
