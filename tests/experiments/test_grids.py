import pytest
from gymnasium import spaces

from sb3_explore import EgocentricExtractor, from_preset
from sb3_explore.experiments import Settings
from tests.toys import FORCES, Scripted

GRID = spaces.Box(0, 1, (6, 7, 3), bool)


@pytest.mark.parametrize(
    ("task", "given", "algorithm", "extractor"),
    [
        ({"space": GRID}, {}, "DQN", "Egocentric"),
        ({"space": spaces.Dict(map=GRID, lives=spaces.Discrete(3))}, {}, "DQN", "Egocentric"),
        ({"space": GRID}, {"policy": "MlpGruPolicy"}, "PPO", "Egocentric"),
        ({"space": GRID, "actions": FORCES}, {"algorithm": "PPO"}, "PPO", "Egocentric"),
        ({"space": GRID}, {"normalize": True}, "PPO", "Standardized"),
        ({"space": spaces.Box(0, 1, (10, 6))}, {}, "PPO", "Standardized"),
    ],
)
def test_the_general_preset_tells_a_grid_by_its_space(task, given, algorithm, extractor):
    settings = Settings.resolve(given, env=lambda: Scripted(**task), timesteps=10**6)
    chosen = settings.algorithm_kwargs["policy_kwargs"]["features_extractor_class"]
    assert (settings.algorithm, chosen) == (algorithm, f"sb3_explore.{extractor}Extractor")


def test_a_stack_of_grids_with_no_channel_axis_is_a_grid():
    model = from_preset(env=lambda: Scripted(space=spaces.Box(0, 3, (8, 8), int)), frame_stack=4, buffer_size=64)
    assert type(extractor := model.q_net.features_extractor) is EgocentricExtractor
    assert extractor.features_dim == 8 * 8 * 4 + 16 + 2 * 7 * 7 * 12
