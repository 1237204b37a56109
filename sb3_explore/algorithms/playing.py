"""A trained model's ``predict`` for playing many steps: on the NumPy back end, and with the task's masks."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.algorithms.dqn_update import QNetworks
from sb3_explore.algorithms.masking import unmasked_predict
from sb3_explore.algorithms.ppo_networks import FlatPPOActor, PPONetworks
from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.algorithms.sac_update import FlatSACActor, SACNetworks
from sb3_explore.core import Observations
from sb3_explore.experience.masks import MaskReader
from sb3_explore.formulas.masks import allowed_values
from sb3_explore.networks import FlatNetwork

#: Takes observations, any masks, any states of a GRU, and which episodes start. Gives actions and the next states.
_Act: TypeAlias = Callable[[Observations, Any, Any, np.ndarray], tuple[np.ndarray, Any]]


class FlatPlayer:
    """Stands in for a model in SB3's ``evaluate_policy``. It draws the same random numbers as the model would."""

    def __init__(self, act: _Act) -> None:
        self._act = act

    def predict(
        self, observations: Observations, state: Any, episode_start: np.ndarray, action_masks: Any = None, **_: Any
    ) -> Any:
        return self._act(observations, action_masks, state, episode_start)


class MaskedPlayer:
    """Passes any masks of ``venv`` to an agent's ``predict``, in SB3's ``evaluate_policy``.

    sb3-contrib's own would do, but it is optional, and it drops a GRU's state.
    """

    def __init__(self, agent: Any, venv: VecEnv) -> None:
        self._agent, self._masks = agent, MaskReader(venv)

    def predict(self, observations: Observations, **kwargs: Any) -> Any:
        return self._agent.predict(observations, action_masks=self._masks.read(), **kwargs)


def flat_player(model: BaseAlgorithm, space: spaces.Space, deterministic: bool) -> FlatPlayer | None:
    """Return a player that acts as ``model.predict`` does, or None unless an actor of training can do just that.

    :param space: of the observations that it will get. ``predict`` would transpose a picture that needs it.
    """
    policy, predict = model.policy, unmasked_predict(model)
    if space != model.observation_space:
        return None
    if predict is DQN.predict and deterministic:
        network = QNetworks().greedy(policy)
        return None if network is None else FlatPlayer(partial(_play_dqn, network, spaces.flatdim(model.action_space)))
    if predict is not BaseAlgorithm.predict or deterministic:
        return None
    if isinstance(policy, ActorCriticPolicy):
        actor = PPONetworks().actor(policy)
        return FlatPlayer(partial(_play_ppo, actor, policy)) if isinstance(actor, FlatPPOActor) else None
    sac_actor = SACNetworks().acting(policy)
    return None if sac_actor is None else FlatPlayer(partial(_play_sac, sac_actor, policy))


def _play_dqn(
    network: FlatNetwork, n_actions: int, observations: Observations, masks: Any, *_: Any
) -> tuple[np.ndarray, None]:
    # Deep exploration has more outputs, after the values.
    return allowed_values(network.predict(network.encode(observations))[:, :n_actions], masks).argmax(1), None


def _play_ppo(
    actor: FlatPPOActor,
    policy: ActorCriticPolicy,
    observations: Observations,
    masks: Any,
    states: Any,
    starts: np.ndarray,
) -> tuple[np.ndarray, Any]:
    if isinstance(policy, MlpGruPolicy):
        states = np.zeros((len(starts), policy.gru_hidden_size), np.float32) if states is None else states
        states = states * np.logical_not(starts)[:, None]
    actions, _, states = actor.act(observations, states, masks)
    space = policy.action_space
    return actions.clip(space.low, space.high) if isinstance(space, spaces.Box) else actions, states


def _play_sac(actor: FlatSACActor, policy: Any, observations: Observations, *_: Any) -> tuple[np.ndarray, None]:
    return policy.unscale_action(actor.predict(observations)[0].reshape(-1, *policy.action_space.shape)), None
