"""What each bonus rewards on Atari under random play, for docs/pictures.md: python studies/pictures/atari_bonuses.py

The games are in SB3's usual wrappers, which end an episode at each lost life and pad the stack of frames with zeros.
"""

import csv
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecTransposeImage

from sb3_explore import make_bonus
from sb3_explore.attach.reward import IntrinsicReward

GAMES = ("MontezumaRevenge", "Venture", "Breakout", "Pong", "Seaquest", "SpaceInvaders", "MsPacman", "Qbert")
OTHER_BONUSES = ("noveld", "icm", "disagreement", "re3", "coin_flip", "e3b", "ride", "ngu", "etd")
N_ENVS, ROLLOUT, STEPS, LEARNED_STEPS = 8, 128, 1536, 1280
# The bytes of Montezuma's Revenge that hold the player's x and y. A place is a square of 8 pixels.
PLAYER, PLACE_SIDE = [42, 43], 8


class Play(NamedTuple):
    """:param ages: steps since the life began, as [steps, environments], and likewise ``places``"""

    env: VecEnv
    first: np.ndarray
    steps: list[tuple[Any, ...]]
    ages: np.ndarray
    places: np.ndarray


def play_at_random(game: str) -> Play:
    games = make_atari_env(f"ale_py:{game}NoFrameskip-v4", N_ENVS, seed=1)
    env, steps, ages, places = VecTransposeImage(VecFrameStack(games, 4)), [], [np.zeros(N_ENVS)], []
    first = env.reset()
    for actions in np.random.default_rng(1).integers(env.action_space.n, size=(STEPS, N_ENVS)):
        places.append([(ale.getRAM()[PLAYER] // PLACE_SIDE).dot([256, 1]) for ale in games.get_attr("ale")])
        steps.append((actions, *env.step(actions)))
        ages.append((ages[-1] + 1) * ~steps[-1][3])
    return Play(env, first, steps, np.array(ages[:-1]), np.array(places))


def scores_of(name: str, play: Play) -> np.ndarray:
    (bonus := make_bonus(name)).setup(play.env.observation_space, play.env.action_space, seed=1)
    reward, scores = IntrinsicReward(bonus), []
    reward.start(play.env, play.first)
    for start in range(0, STEPS, ROLLOUT):
        for step in play.steps[start : start + ROLLOUT]:
            reward.record(*step)
        scores.append(reward.score_rollout().sums.reshape(ROLLOUT, N_ENVS))
        if start < LEARNED_STEPS:
            reward.update_bonus(at_once=True)
        else:
            reward.drop_steps()
    return np.concatenate(scores)


def ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse]


def row(game: str, name: str, play: Play) -> list[str]:
    scores = scores_of(name, play)
    late, is_early_in_life = scores[STEPS // 2 :], play.ages[STEPS // 2 :] < 3
    visits = np.bincount(play.places[:LEARNED_STEPS].ravel(), minlength=2**16)[play.places[LEARNED_STEPS:]]
    correlation = np.corrcoef(ranks(scores[LEARNED_STEPS:]), ranks(-visits))[0, 1] if game == GAMES[0] else None
    ratio = late[is_early_in_life].mean() / late[~is_early_in_life].mean()
    return [game, name, f"{ratio:.2f}", "" if correlation is None else f"{correlation:.2f}"]


if __name__ == "__main__":
    rows = []
    for game in GAMES[::-1]:
        play = play_at_random(game)
        rows += [row(game, name, play) for name in ("rnd", *(OTHER_BONUSES if game == GAMES[0] else ()))]
    with Path(__file__).with_name("atari.csv").open("w", newline="", encoding="utf-8") as file:
        header = ["game", "bonus", "early_over_rest", "rarity_correlation"]
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
