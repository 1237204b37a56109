"""A bonus inside a model's zip."""

import io
import subprocess
import sys
import threading
from copy import deepcopy

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_explore import RND, Bonus, BonusCallback, BonusDQN, CountBonus, DualCriticPPO, UsageError
from sb3_explore.attach.saving import saved_bonus
from tests.cli.later_release import add_settings
from tests.toys import ATTACHED, OWN, envs_for, states, tiny, train, weights

POINTS = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)


class Minimal(Bonus):
    steps = 0

    def score(self, batch):
        return np.ones(len(batch))

    def update(self, batch):
        self.steps += len(batch)


class OwnInit(Minimal):
    def __init__(self, steps=0):
        self.steps = steps


class OwnSetup(Minimal):
    def setup(self, observation_space, action_space):
        self.steps = 0


class HalfSaved(OwnSetup):
    def state_dict(self):
        return {"steps": self.steps}


class Saved(HalfSaved):
    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


def resume(algorithm, path, bonus, steps=16):
    """Load a model and train it further, with ``bonus`` where it needs a new callback. Return the model."""
    model = algorithm.load(path, envs_for(algorithm), device="cpu")
    callbacks = [] if algorithm in OWN else [BonusCallback(bonus)]
    return model.learn(steps, callback=callbacks, reset_num_timesteps=False)


def small_rnd():
    return RND(batch_size=12, net_arch=[8])


@pytest.mark.parametrize("algorithm", [*ATTACHED, SAC])
def test_a_loaded_model_has_the_bonus_with_its_optimiser_and_scale(algorithm, path):
    model = train(algorithm, small_rnd() * CountBonus(3), bonus_coef=None)
    model.save(path)
    loaded = resume(algorithm, path, small_rnd() * CountBonus(3), steps=0)
    assert loaded.bonus_state.reward.scale.state_dict() == model.bonus_state.reward.scale.state_dict()
    before, after = saved_bonus(model), saved_bonus(loaded)
    batch = states(POINTS, actions=[model.action_space.sample() for _ in POINTS])
    for _ in range(2):
        assert_array_equal(after.score(batch), before.score(batch))
        before.update(batch)
        after.update(batch)


@pytest.mark.parametrize("algorithm", ATTACHED)
def test_a_mid_run_checkpoint_carries_the_bonus_of_its_moment(algorithm, tmp_path):
    checkpoints = CheckpointCallback(20, tmp_path, save_replay_buffer=True)
    train(algorithm, CountBonus(1), None, 64, [checkpoints])
    model = resume(algorithm, tmp_path / "rl_model_40_steps.zip", CountBonus(1))
    assert list(saved_bonus(model).counts.values()) == [32 + 16]
    assert model.bonus_state.reward.coef == 0.5


@pytest.mark.parametrize("algorithm", [PPO, BonusDQN])
@pytest.mark.parametrize("cls", [Minimal, OwnInit, OwnSetup, HalfSaved, Saved])
def test_a_users_bonus_goes_on_after_loading(algorithm, cls, path):
    train(algorithm, cls()).save(path)
    assert saved_bonus(resume(algorithm, path, cls())).steps == 48


@pytest.mark.parametrize("algorithm", OWN)
def test_a_bonus_class_made_in_a_script_travels_with_the_model(algorithm, path):
    class Local(OwnSetup):
        def setup(self, observation_space, action_space):
            self.steps = 100

    train(algorithm, Local()).save(path)
    assert resume(algorithm, path, None).bonus.steps == 148


@pytest.mark.slow
def test_a_stock_models_zip_loads_and_saves_where_this_package_is_missing(path):
    train(DQN, small_rnd() * Minimal()).save(path)
    script = (
        "import sys, warnings; sys.modules['sb3_explore'] = sys.modules['tests'] = None\n"
        "from stable_baselines3 import DQN\n"
        "warnings.simplefilter('error', UserWarning)\n"
        "DQN.load(sys.argv[1]).save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert saved_bonus(DQN.load(path)).second.steps == 32


def test_a_new_callback_goes_on_from_a_model_in_memory():
    model, callback = train(PPO, CountBonus(1)), BonusCallback(CountBonus(1))
    model.learn(16, callback=callback)
    assert list(callback.bonus.counts.values()) == [48]


def test_another_bonus_does_not_silently_replace_a_saved_one(path):
    train(PPO, CountBonus(bins=5)).save(path)
    with pytest.raises(UsageError, match=r"bins=5.*bins=6"):
        resume(PPO, path, CountBonus(bins=6))
    model = PPO.load(path, envs_for(PPO))
    del model.bonus_state
    assert saved_bonus(model.learn(16, callback=BonusCallback(Minimal()))).steps == 16


@pytest.mark.parametrize("algorithm", OWN)
def test_a_model_loads_without_an_environment_and_saves_again(algorithm, path):
    model, file = train(algorithm, CountBonus(1), bonus_coef=lambda progress: 3 * progress), io.BytesIO()
    model.save(path.with_suffix(""))
    algorithm.load(path).save(file)
    loaded = algorithm.load(file)
    assert loaded.bonus_coef(0.5) == 1.5
    assert_array_equal(weights(loaded.policy), weights(model.policy))
    loaded.set_env(envs_for(algorithm))
    assert list(loaded.learn(16).bonus.counts.values()) == [48]


@pytest.mark.parametrize("algorithm", OWN)
def test_load_takes_a_bonus_by_name_with_its_keywords(algorithm, path):
    train(algorithm, RND(net_arch=[8])).save(path)
    loaded = algorithm.load(path, bonus="rnd", bonus_kwargs={"net_arch": [8], "learning_rate": 0.5})
    assert loaded.bonus.optimizers[0].param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("algorithm", OWN)
def test_assigning_a_fresh_bonus_starts_it_afresh(algorithm):
    model = train(algorithm, CountBonus(1))
    model.bonus = CountBonus(1)
    assert list(model.learn(16).bonus.counts.values()) == [16]


@pytest.mark.parametrize("algorithm", OWN)
@pytest.mark.parametrize("had_bonus", [False, True])
def test_a_model_without_a_bonus_saves_and_goes_on(algorithm, had_bonus, path):
    model = train(algorithm, "rnd" if had_bonus else None)
    model.bonus = None
    model.save(path)
    loaded = resume(algorithm, path, None)
    assert (loaded.bonus, loaded.num_timesteps) == (None, 48)


def test_the_bonus_critic_and_every_optimiser_go_on_as_if_never_saved(path):
    def go_on(model):
        model.set_env(envs_for(DualCriticPPO))
        model.set_random_seed(1)
        return model.learn(32)

    model = train(DualCriticPPO, small_rnd(), bonus_value_learning_rate=0.01, bonus_gamma=0.5)
    model.save(path)
    loaded, kept = go_on(DualCriticPPO.load(path, device="cpu")), go_on(model)
    assert_array_equal(weights(loaded.bonus_critic), weights(kept.bonus_critic))
    assert_array_equal(weights(loaded.policy), weights(kept.policy))


@pytest.mark.filterwarnings("error::UserWarning")
def test_n_step_returns_survive_loading(path):
    train(BonusDQN, "rnd", n_steps=3).save(path)
    assert BonusDQN.load(path).replay_buffer.n_steps == 3


def test_a_stock_dqn_can_be_loaded_to_go_on_with_a_bonus(path):
    tiny(DQN).learn(16).save(path)
    assert BonusDQN.load(path, envs_for(DQN), bonus=Minimal()).learn(16).bonus.steps == 16


@pytest.mark.parametrize(
    ("algorithm", "method"), [(BonusDQN, "save"), (DualCriticPPO, "save"), (BonusDQN, "save_replay_buffer")]
)
def test_a_failed_save_leaves_the_previous_file_whole(algorithm, method, path):
    model = train(algorithm, Minimal(), steps=16)
    getattr(model, method)(path)
    before = path.read_bytes()
    (model.bonus if method == "save" else model.replay_buffer).lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        getattr(model, method)(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("algorithm", [PPO, BonusDQN])
def test_a_bonus_that_cannot_be_read_is_an_error_and_not_a_warning(algorithm, path, monkeypatch):
    model = train(algorithm, Minimal(), steps=16)
    model.save(path)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"cannot be imported.*Minimal"):
        patch.delattr(sys.modules[__name__], "Minimal")
        resume(algorithm, path, Saved())
    model.bonus_state = bytes(model.bonus_state)[:-50]
    model.save(path)
    with pytest.raises(UsageError, match="damaged"):
        resume(algorithm, path, Minimal())


@pytest.mark.parametrize("algorithm", OWN)
@pytest.mark.parametrize("as_custom_objects", [False, True])
def test_what_is_passed_to_load_wins(algorithm, as_custom_objects, path):
    def load(**given):
        given = {"custom_objects": given} if as_custom_objects else given
        return algorithm.load(path, envs_for(algorithm), **given).learn(16)

    train(algorithm, CountBonus(1), bonus_coef=0.25).save(path)
    assert load().bonus.counts.total() == load(bonus="counts", bonus_kwargs={"bins": 1}).bonus.counts.total() == 48
    without = load(bonus=None)
    assert (without.bonus, "bonus/coef" in without.logger.name_to_value) == (None, False)
    assert load(bonus=Minimal).bonus.steps == 16
    finer = load(bonus_kwargs={"bins": 2}).bonus
    assert (finer.bins, finer.counts.total()) == (2, 16)
    coefs = [load(bonus_coef=coef).logger.name_to_value["bonus/coef"] for coef in (2.0, None)]
    assert coefs[0] == 2 and coefs[1] not in (0.25, 2)


def test_another_bonus_gets_a_fresh_critic(path):
    train(DualCriticPPO, "counts").save(path)
    assert DualCriticPPO.load(path).bonus_critic.value_net[-1].weight.any()
    assert not DualCriticPPO.load(path, bonus="rnd").bonus_critic.value_net[-1].weight.any()


def test_only_the_users_factor_of_a_product_is_pickled():
    state = bytes(train(PPO, Minimal() * small_rnd()).bonus_state)
    assert b"sb3_explore.features" not in state and b"sb3_explore.networks" not in state


def test_steps_that_wait_for_a_full_minibatch_are_saved_with_the_bonus(tmp_path):
    train(BonusDQN, RND(batch_size=64), None, 48, [CheckpointCallback(20, tmp_path)])
    assert BonusDQN.load(tmp_path / "rl_model_40_steps.zip").bonus.steps_until_change == 64 - 38


def test_a_save_in_the_middle_of_ppos_rollout_takes_no_steps_from_it(tmp_path):
    model = train(DualCriticPPO, RND(batch_size=64), None, 32, [CheckpointCallback(3, tmp_path)])
    assert model.bonus.steps_until_change == 32


def test_a_keyword_added_in_a_later_release_does_not_stop_a_callback_from_going_on(path, monkeypatch):
    train(PPO, CountBonus(1)).save(path)
    add_settings(monkeypatch)
    assert saved_bonus(resume(PPO, path, CountBonus(1))).counts.total() == 48


class Applies(Minimal):
    def __init__(self, function, learning_rate=0.1):
        self.function, self.learning_rate = function, learning_rate


def test_load_tells_apart_what_the_saved_bonus_would_overwrite(path):
    train(BonusDQN, Applies(lambda: 1) * CountBonus(1)).save(path)
    loaded = [
        BonusDQN.load(path, bonus=first * CountBonus(1)).bonus.first
        for first in (Applies(lambda: 1), Applies(lambda: 2), Applies(lambda: 1, learning_rate=0.5))
    ]
    assert [(x.steps, x.function(), x.learning_rate) for x in loaded] == [(32, 1, 0.1), (0, 2, 0.1), (0, 1, 0.5)]


def test_load_takes_a_products_keywords_by_factor(path):
    train(BonusDQN, "tabular*rnd").save(path)
    bonus = BonusDQN.load(path, bonus_kwargs={"rnd": {"learning_rate": 0.5}}).bonus
    assert (bonus.first.counts.total(), bonus.second.learning_rate) == (32, 0.5)
    with pytest.raises(UsageError, match="factor in bonus_kwargs 'e3b'"):
        BonusDQN.load(path, bonus_kwargs={"e3b": {}})


def test_set_parameters_moves_the_bonus_critic_too(path):
    (source := train(DualCriticPPO, "counts")).save(path)
    for parameters in deepcopy(source.get_parameters()), path.with_suffix(""), io.BytesIO(path.read_bytes()):
        (model := tiny(DualCriticPPO, bonus="counts", seed=1)).set_parameters(parameters)
        assert_array_equal(weights(model.bonus_critic), weights(source.bonus_critic))
    (stock := tiny(PPO, seed=1)).set_parameters(source.get_parameters())
    assert_array_equal(weights(stock.policy), weights(source.policy))
