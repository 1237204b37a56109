"""How a trained agent does on the task's own reward, and a video of it."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from PIL import Image
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization, unwrap_vec_normalize

from sb3_explore.algorithms.masking import WithMasks
from sb3_explore.algorithms.playing import MaskedPlayer, flat_player
from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import UsageError, check_bool, check_integer
from sb3_explore.experiments.environments import in_process, make_envs
from sb3_explore.experiments.runs.agents import AgentSnapshot, reading
from sb3_explore.experiments.runs.build import normalized, torch_threads
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested
from sb3_explore.experiments.runs.scores import success_in
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.held import instance_in
from sb3_explore.experiments.settings.making import make_bare_env
from sb3_explore.files import replacing
from sb3_explore.networks.flat import one_blas_thread

#: Where the environment has no time limit, a policy could walk in circles for ever.
STEP_LIMIT = 10_000
_LIMIT_OVER_LONGEST_EPISODE = 10
_PARALLEL_EPISODES = 10
MOST_FRAMES = 500
# Browsers slow down a GIF whose frames are shorter than this.
_LEAST_MILLISECONDS = 20
_LAST_FRAME_MILLISECONDS = 1_000


class Evaluation(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray | None
    #: The agent that played, and in words how it chose its actions.
    file: Path
    acting: str


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool | None = None,
    last: bool = False,
    video: str | os.PathLike[str] | None = None,
    env: Any = None,
    return_successes: bool = False,
) -> tuple[Any, ...]:
    """Play the best agent in a run folder, and return the environment's own return and the length of each episode.

    :param seed: of the episodes' starts, and of any sampled actions
    :param deterministic: act greedily, or sample. If left out, the agent acts as its policy was trained to: DQN,
        QR-DQN, TD3 and DDPG greedily, and the others by sampling.
    :param last: play the last agent instead
    :param video: a GIF file, in which to show one more episode
    :param env: the task to play, in place of the run's. A run on an instance or a vector environment needs it.
    :param return_successes: also return whether each episode succeeded, or None if the task's ``info`` never says
    """
    return evaluate_run(run, episodes, seed, deterministic, last, video, env)[: 3 if return_successes else 2]


def evaluate_run(
    run: str | os.PathLike[str],
    episodes: int,
    seed: int,
    deterministic: bool | None,
    last: bool,
    video: str | os.PathLike[str] | None = None,
    env: Any = None,
) -> Evaluation:
    """Like :func:`evaluate`, and also say which agent played and how."""
    episodes, seed = check_integer("episodes", episodes), check_integer("seed", seed, 0)
    folder, film = RunFolder(run), None if video is None else Film(video)
    settings = folder.read_settings(env)
    if deterministic is None:
        deterministic = settings.traits.deterministic
    deterministic = check_bool("deterministic", deterministic)
    files = folder.agent(check_bool("last", last))
    with closing(evaluation_envs(settings, 1)) as venv, reading(files.model):
        model = AgentSnapshot.read(files, settings).load(settings, venv)
    if film is not None:
        model.set_random_seed(derive_seed(seed, stream=1))
        play(model, _filmed(settings, film), 1, seed, deterministic)
        film.save()
    model.set_random_seed(derive_seed(seed, stream=1))  # for the sampled actions
    played = play_for_successes(model, settings, episodes, seed, deterministic)
    return Evaluation(*played, files.model, _describe_acting(model, settings, deterministic))


def _filmed(settings: Settings, film: "Film") -> Settings:
    if instance_in(settings.env) is not None:
        raise UsageError("A video needs a copy of the task with a render_mode of its own. Give its class as env.")
    settings = in_process(settings)
    with make_bare_env(settings.env, settings.env_kwargs) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UsageError(f'There can be no video of {settings.env}: "rgb_array" is not among its render_modes.')
    wrappers = [{"class": Camera, "film": film}, *settings.wrappers]
    env_kwargs = settings.env_kwargs | {"render_mode": "rgb_array"}
    return replace(settings, env_kwargs=env_kwargs, wrappers=wrappers)


def _describe_acting(model: Any, settings: Settings, deterministic: bool) -> str:
    if not deterministic and settings.traits.epsilon_greedy:
        return f"acted epsilon-greedily, with epsilon {model.exploration_rate:.3g}"
    return "acted greedily" if deterministic or settings.traits.deterministic else "sampled its actions"


class Successes:
    """An ``on_step`` that notes whether each episode succeeded.

    :param on_step: is called too
    """

    def __init__(self, on_step: Callable[[], None] = lambda: None) -> None:
        self._on_step = on_step
        self.said: list[bool | None] = []

    def __call__(self, step: dict[str, Any], _globals: Any) -> None:
        self._on_step()
        if step["done"] and "episode" in step["info"]:
            self.said.append(success_in(step["info"]))


def play_for_successes(
    model: BaseAlgorithm, settings: Settings, episodes: int, seed: int, deterministic: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Like :func:`play`, with the successes if the task tells of any, or if they are the target."""
    returns, lengths = play(model, settings, episodes, seed, deterministic, noted := Successes(raise_if_stop_requested))
    is_known = settings.target_success is not None or any(said is not None for said in noted.said)
    return returns, lengths, np.array(noted.said, dtype=bool) if is_known else None


def play(
    model: BaseAlgorithm,
    settings: Settings,
    episodes: int,
    seed: int,
    deterministic: bool,
    on_step: Callable[..., None] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Like :func:`evaluate`, for a model in memory. The episodes start from seeds that no training run uses."""
    longest = max((int(episode["l"]) for episode in model.ep_info_buffer or ()), default=0)
    step_limit = max(STEP_LIMIT, _LIMIT_OVER_LONGEST_EPISODE * longest)
    with closing(evaluation_envs(settings, episodes, step_limit)) as venv:
        if (trained := model.get_vec_normalize_env()) is not None:
            venv = normalized(venv)
            sync_envs_normalization(trained, venv)
        venv.seed(derive_seed(seed, stream=1))
        venv = model._wrap_env(venv)  # which transposes pictures, as it did in training
        return play_in(model, venv, settings, episodes, deterministic, on_step)


def evaluation_envs(settings: Settings, episodes: int, step_limit: int | None = None) -> VecEnv:
    """Return no more copies of the task than the run had in one process. A simulator may allow no more."""
    if settings.vec_env == "subprocess":  # starting the processes would take longer than the episodes
        settings = replace(settings, vec_env="dummy", n_envs=1)
    return make_envs(settings, step_limit, n_envs=min(episodes, settings.n_envs, _PARALLEL_EPISODES), is_stored=True)


def play_in(
    model: BaseAlgorithm,
    venv: Any,
    settings: Settings,
    episodes: int,
    deterministic: bool | None = None,
    on_step: Callable[..., None] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the return and the length of each episode. Any ``VecNormalize`` in ``venv`` is frozen."""
    if (normalizer := unwrap_vec_normalize(venv)) is not None:
        normalizer.training = False
    deterministic = settings.traits.deterministic if deterministic is None else deterministic
    agent: Any = flat_player(model, venv.observation_space, deterministic) or model
    if model.use_sde and not deterministic:
        agent = _WithFreshNoise(model, settings)
    if settings.traits.uses_masks or isinstance(model, WithMasks):
        agent = MaskedPlayer(agent, venv)
    with torch_threads(settings, venv), one_blas_thread():
        played = evaluate_policy(agent, venv, episodes, deterministic, callback=on_step, return_episode_rewards=True)
    return np.array(played[0]), np.array(played[1])


class _WithFreshNoise:
    """Draws gSDE's noise anew as often as training does. SB3's ``predict`` would keep one draw for good."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self._model, self._steps = model, 0
        is_on_policy = settings.traits.on_policy
        self._actor = model.policy if is_on_policy else model.actor
        self._rollout_is_episode = not is_on_policy and model.train_freq.unit == TrainFrequencyUnit.EPISODE
        self._rollout_steps = model.n_steps if is_on_policy else model.train_freq.frequency

    def predict(self, observations: Any, episode_start: np.ndarray, **kwargs: Any) -> Any:
        if episode_start.any() if self._rollout_is_episode else self._steps == self._rollout_steps:
            self._steps = 0
        period = self._model.sde_sample_freq
        if self._steps == 0 or (period > 0 and self._steps % period == 0):
            self._actor.reset_noise(len(episode_start))
        self._steps += 1
        return self._model.predict(observations, episode_start=episode_start, **kwargs)


class Film:
    """An episode's frames. A long episode keeps every second frame, or every fourth, and so plays faster."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() != ".gif":
            raise UsageError(f"A video is saved as a GIF, so {path} must end in .gif.")
        self.frames_a_second = 30.0
        self._frames: list[Image.Image] = []
        self._seen, self._stride = 0, 1

    def add(self, env: gym.Env, is_last: bool = False) -> None:
        if self._seen % self._stride == 0 or is_last:
            self._frames.append(Image.fromarray(_render(env)).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE))
        self._seen += 1
        if len(self._frames) > MOST_FRAMES and not is_last:
            self._frames, self._stride = self._frames[::2], 2 * self._stride

    def save(self) -> None:
        first, *others = self._frames
        each = max(1_000 / self.frames_a_second, _LEAST_MILLISECONDS)
        durations = [each] * len(others) + [max(each, _LAST_FRAME_MILLISECONDS)]
        with replacing(self.path) as draft:
            first.save(draft, save_all=True, append_images=others, duration=durations, loop=0)


def _render(env: gym.Env) -> np.ndarray:
    try:
        return np.asarray(env.render(), dtype=np.uint8)
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"Cannot draw the environment: {error}") from error


class Camera(gym.Wrapper):
    """Films the first episode. Beneath a run's wrappers, it sees every step of the environment's own episode."""

    def __init__(self, env: gym.Env, film: Film) -> None:
        super().__init__(env)
        self._film, self._has_stepped, self._is_over = film, False, False
        film.frames_a_second = env.metadata.get("render_fps") or film.frames_a_second

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self._is_over = self._has_stepped
        if not self._is_over:
            self._film.add(self.env)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._has_stepped = True
        if not self._is_over:
            self._film.add(self.env, is_last=result[2] or result[3])
        return result
