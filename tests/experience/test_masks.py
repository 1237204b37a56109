import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore.experience.masks import MaskLayout


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.Discrete(4, start=-1), [1, 0, 0, 1], {(-1,), (2,)}),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (spaces.MultiBinary(2), [1, 1, 0, 1], {(0, 1), (1, 1)}),
    ],
)
def test_a_draw_gives_all_the_allowed_actions_and_no_other(space, mask, allowed):
    rng = np.random.default_rng(0)
    actions = [MaskLayout(space).draw(np.array(mask, bool), rng) for _ in range(30)]
    assert {np.shape(action) for action in actions} == {space.shape}
    assert {tuple(np.ravel(action)) for action in actions} == allowed
