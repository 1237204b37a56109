"""The policy as a model of stock SB3. Layers that SB3 lacks are traced, and become its features extractor."""

import inspect
import io
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, preprocess_obs
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn

from sb3_explore.algorithms.policies import DQNMlpPolicy
from sb3_explore.experiments.exporting import standalone
from sb3_explore.experiments.exporting.checking import predicted, takes_masks
from sb3_explore.experiments.exporting.graph import GreedyGraph, Inputs, Player, traced
from sb3_explore.experiments.exporting.observations import Normalize, Preprocessing, by_key, in_order, transposed
from sb3_explore.experiments.settings.tables import without
from sb3_explore.features.spaces import parts
from sb3_explore.lookup import named_keywords
from sb3_explore.networks import activations

# The other settings are for training, and may be objects of ours or of the user's.
_KEPT = ("gamma", "use_sde", "sde_sample_freq", "exploration_rate", "target_entropy", "buffer_size", "num_timesteps")


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith(("stable_baselines3.", "sb3_contrib.", "torch."))


def stock_class(instance: object) -> Any:
    return next(filter(_is_stock, type(instance).__mro__))


class _FromSource:
    """Unpickles as an expression on a module's names. cloudpickle would store bytecode, which fits one Python."""

    def __init__(self, module: ModuleType, expression: str, **names: Any) -> None:
        self._expression = expression
        self._names = {"__name__": "exported_policy", "source": inspect.getsource(module), **names}

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (f"exec(source) or {self._expression}", self._names)


class _Front(nn.Module):
    """The graph's layers that the stock policy has no place for."""

    def __init__(self, model: BaseAlgorithm, graph: GreedyGraph, with_hidden: bool) -> None:
        super().__init__()
        self.preprocessing = Preprocessing(model, is_one_hot=True)
        self.extractor, self.trunk = graph.extractor, graph.trunk
        self.hidden = graph.hidden if with_hidden else nn.Identity()

    def forward(self, *inputs: Any) -> th.Tensor:
        features = self.extractor(self.preprocessing(inputs[0]))
        return self.hidden(features if self.trunk is None else self.trunk(features, inputs[1]))

    def is_stock(self) -> bool:
        is_normalized = any(isinstance(part, Normalize) for part in self.preprocessing.normalizers)
        has_stock_extractor = all(_is_stock(type(part)) for part in self.extractor.modules())
        return has_stock_extractor and not is_normalized and self.trunk is None and type(self.hidden) is nn.Identity


def write_zip(model: BaseAlgorithm, graph: GreedyGraph, inputs: Inputs, path: Path) -> Player:
    policy: Any = model.policy
    algorithm, base, weights = stock_class(model), stock_class(policy), policy.state_dict()
    known = named_keywords(base).keys() - {"optimizer_class", "optimizer_kwargs"}
    kwargs = {name: value for name, value in model.policy_kwargs.items() if name in known}
    has_own_q_net = isinstance(policy, DQNMlpPolicy) and bool(policy.layer_norm or policy.index_dim)
    if has_own_q_net:  # the stock network is then just the head
        kwargs["net_arch"] = []
    for head in ("q_net.q_net.0", "q_net_target.q_net.0") if has_own_q_net else ("action_net",):
        weights |= graph.head.state_dict(prefix=f"{head}.")
    front, space = _Front(model, graph, has_own_q_net), model.observation_space
    if is_traced := not front.is_stock():
        space = _channels_first(graph.observation_space)
        kwargs = without(kwargs, ("features_extractor_class", "features_extractor_kwargs", "normalize_images"))
        kwargs["traced"] = _traced_extractor(front, space, inputs)
    is_extended = is_traced or (graph.has_masks and not takes_masks(algorithm.predict))

    stock = _new_model(algorithm, standalone.exported_policy(base) if is_extended else base, kwargs, space, model)
    stock.policy.load_state_dict({name: weights[name] for name in stock.policy.state_dict()})
    if is_extended:
        stock.policy_class = _FromSource(standalone, "exported_policy(stock)", stock=base)
    if kwargs.get("activation_fn") is activations.LayerNormReLU:
        stock.policy_kwargs["activation_fn"] = _FromSource(activations, "LayerNormReLU")
    with path.open("wb") as file:
        stock.save(file)
    with path.open("rb") as file:
        return partial(predicted, algorithm.load(file, device="cpu").policy.predict)


def _new_model(algorithm: Any, policy: type, kwargs: dict[str, Any], space: spaces.Space, like: BaseAlgorithm) -> Any:
    """Make a model with no environment, as SB3's ``load`` does."""
    model = algorithm(policy, None, device="cpu", _init_setup_model=False)
    vars(model).update({name: getattr(like, name) for name in _KEPT if hasattr(like, name)})
    vars(model).update(observation_space=space, action_space=like.action_space, n_envs=1, policy_kwargs=kwargs)
    model._setup_model()
    return model


def _channels_first(space: spaces.Space) -> spaces.Space:
    """Return the space that SB3 would make of the task's, so that ``load`` accepts the task."""
    each: list[Any] = parts(space)
    is_last = [is_image_space(part) and not is_image_space_channels_first(part) for part in each]
    each = [VecTransposeImage.transpose_space(x) if last else x for x, last in zip(each, is_last, strict=True)]
    return spaces.Dict(list(by_key(space, each).items())) if isinstance(space, spaces.Dict) else each[0]


def _traced_extractor(front: _Front, space: spaces.Space, inputs: Inputs) -> dict[str, Any]:
    """Return the keywords of ``standalone.TracedExtractor``."""
    tensors = inputs.map(lambda rows: th.tensor(rows[:1]))
    handed: list[Any] = [
        transposed(rows, part.shape) if isinstance(part, spaces.Box) else preprocess_obs(rows, part)
        for rows, part in zip(in_order(space, tensors.observations), parts(space), strict=True)
    ]
    example, program = Inputs(by_key(space, handed), gru_state=tensors.gru_state), io.BytesIO()
    th.export.save(traced(front, example.map(th.Tensor.numpy)), program)
    return {
        "features_dim": front(*example.given()).shape[1],
        "program": program,
        "dtypes": by_key(space, [rows.dtype for rows in handed]),
        "state_size": 0 if front.trunk is None else front.trunk.gru.hidden_size,
    }
