import pickle

import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore import ObservationEncoder, UsageError
from tests.bonuses.steps import PLANE, steps

OPEN_LINE = spaces.Box(-np.inf, np.inf, (1,))


@pytest.mark.parametrize("shape", [(16, 16, 3), (3, 16, 16)])
def test_a_picture_is_flattened_with_channels_first_beside_the_other_parts(shape):
    encoder = ObservationEncoder(spaces.Dict(camera=spaces.Box(0, 255, shape, np.uint8), room=spaces.Discrete(2)))
    red = np.zeros((1, *shape), np.uint8)
    np.moveaxis(red[0], shape.index(3), 0)[0] = 255
    rows = encoder({"camera": red, "room": np.array([1])})
    assert (rows.dtype, encoder.features_dim) == (np.float32, 770)
    np.testing.assert_allclose(rows, [[1] * 256 + [-1] * 512 + [0, 1]], rtol=1e-6)
    assert encoder({"camera": red[:0], "room": np.zeros(0, int)}).shape == (0, 770)


def test_unbounded_values_are_standardised_and_the_statistics_are_stored():
    encoder, loaded = ObservationEncoder(OPEN_LINE), ObservationEncoder(OPEN_LINE)
    assert encoder(np.array([[3.0]])).tolist() == [[3]]
    for rows in [], [[8.0]], [[12.0]]:
        encoder.update(np.array(rows))
    loaded.load_state_dict(encoder.state_dict())
    for each in encoder, loaded, pickle.loads(pickle.dumps(encoder)):
        assert each(np.array([[10.0], [14.0], [99.0]])).tolist() == [[0], [2], [5]]


def test_a_pickle_keeps_the_selection_and_names_no_internal_class():
    data = pickle.dumps(ObservationEncoder(PLANE, select=[1]))
    assert pickle.loads(data)(np.array([[0.25, 0.5]])).tolist() == [[0.5]]
    assert data.count(b"sb3_explore") == 1


@pytest.mark.parametrize(("given", "cause"), [(steps([1, 2]), r"batch\.observations"), (1, "rows first")])
def test_what_is_no_batch_of_observations_is_named(given, cause):
    with pytest.raises(UsageError, match=cause):
        ObservationEncoder(spaces.Discrete(3))(given)
