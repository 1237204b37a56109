import numpy as np
import pytest

from sb3_explore import E3B, NovelD
from tests.bonuses.steps import episode, patch, ready, set_linear, steps


def with_plain_error(**kwargs):
    """e(s) = 10·‖s‖."""
    bonus = ready(NovelD(net_arch=(), output_dim=2, **kwargs))
    set_linear(bonus.distillation.predictor.head[0], 10)
    set_linear(bonus.distillation.target.head[0], 0)
    return bonus


# e is 2, 3, 8, 3 in another cell, 8 again and 5.
STATES = [[0.2, 0], [0.3, 0], [0.8, 0], [0, 0.3], [0.8, 0], [-0.3, 0.4]]


def test_the_gain_in_novelty_is_scored_on_first_visits():
    bonus = with_plain_error()
    assert bonus.score(episode(bonus, STATES)) == pytest.approx([2, 6.5, 0, 0, 1], abs=1e-5)


def test_without_its_episodic_part_every_visit_scores():
    bonus = with_plain_error(alpha=0.1, episodic=False)
    assert bonus.make_memory(1) is None
    assert bonus.score(steps(STATES[:-1], STATES[1:])) == pytest.approx([2.8, 7.7, 2.2, 7.7, 4.2])


def test_the_product_with_e3b():
    product = ready(E3B() * with_plain_error(alpha=0.1, episodic=False))
    batch = episode(product, STATES)
    assert product.score(batch) == pytest.approx(batch.episodic_factors * [2.8, 7.7, 2.2, 7.7, 4.2])


def test_crossing_the_frontier_outward_scores_most():
    known, new = patch([-0.6, -0.6], 6400), patch([0.6, 0.6], 50)
    bonus = ready(NovelD())
    bonus.update(steps(known))
    known = known[:50]
    outward, inward, within, beyond = (
        np.mean(bonus.score(steps(*pair))) for pair in [(known, new), (new, known), (known, known), (new, new)]
    )
    assert inward == 0
    assert 5 * within < beyond < 0.6 * outward
