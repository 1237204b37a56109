"""Both back ends take the steps that plain torch takes, and NumPy is chosen only where it gives the same."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from threadpoolctl import ThreadpoolController, threadpool_limits
from torch import nn

from sb3_explore import GridExtractor, LayerNormReLU
from sb3_explore.networks import AutogradNetwork, Backends, FlatNetwork, Mlp, choose_network
from sb3_explore.networks.flat import can_stack, one_blas_thread
from tests.toys import weights

ROWS = np.linspace(-3, 3, 10, dtype=np.float32).reshape(5, 2)


def as_mlps(module, optimizer):
    return [Mlp(np.asarray, list(module), optimizer)]


def chooser():
    return partial(choose_network, Backends(as_mlps))


def every_layer():
    th.manual_seed(0)
    hidden = [nn.LayerNorm(4), nn.ReLU(), LayerNormReLU(), nn.Tanh(), nn.LeakyReLU(0.1), nn.ELU()]
    return nn.Sequential(nn.Linear(2, 4), *(part for layer in hidden for part in (layer, nn.Linear(4, 4))))


def torch_step(module, optimizer, rows, size=1.0, max_grad_norm=0.5):
    optimizer.zero_grad()
    (size * module(th.from_numpy(rows)).square().sum() / 2).backward()
    nn.utils.clip_grad_norm_(module.parameters(), max_grad_norm)
    optimizer.step()


def our_step(network, rows, size=1.0):
    network.backward(size * network.forward(rows))
    network.step(0.5)


ADAMS = [
    (th.optim.Adam, {}),
    (th.optim.Adam, {"weight_decay": 0.1}),
    (th.optim.AdamW, {"weight_decay": 0.5}),
    (th.optim.Adam, {"betas": (0.5, 0.6), "eps": 0.1}),
]


@pytest.mark.parametrize("back_end", [FlatNetwork, AutogradNetwork])
@pytest.mark.parametrize(("cls", "kwargs"), ADAMS)
def test_steps_are_torchs_clipped_steps(back_end, cls, kwargs):
    module, twin = every_layer(), every_layer()
    ours, theirs = (cls(each.parameters(), 0.01, **kwargs) for each in (module, twin))
    if back_end is AutogradNetwork:
        module.register_forward_hook(lambda *_: None)
    network = chooser()(module, ours)
    assert type(network) is back_end
    for size in (1, 100, 0.01, 5):
        our_step(network, ROWS, size)
        torch_step(twin, theirs, ROWS, size)
    assert_allclose(weights(module), weights(twin), atol=1e-5)
    assert_allclose(network.predict(np.tile(ROWS, (500, 1)))[-5:], twin(th.from_numpy(ROWS)).detach(), atol=1e-5)


@pytest.mark.parametrize("make", [lambda m, o: FlatNetwork(*as_mlps(m, o)), lambda m, o: AutogradNetwork(m, [m], o)])
def test_the_gradient_at_the_inputs(make):
    module, rows = every_layer(), th.tensor(ROWS, requires_grad=True)
    (expected,) = th.autograd.grad(module(rows).square().sum() / 2, rows)
    network = make(module, th.optim.Adam(module.parameters()))
    network.backward(network.forward(ROWS.copy(), needs_input_gradients=True))
    assert_allclose(network.input_gradients(), expected, atol=1e-6)


def test_torch_and_numpy_can_take_turns_with_one_optimiser():
    module, twin, backend = every_layer(), every_layer(), chooser()
    ours, theirs = (th.optim.Adam(each.parameters(), 0.01) for each in (module, twin))
    for _ in range(3):
        torch_step(module, ours, ROWS)
        our_step(backend(module, ours), ROWS)
        torch_step(twin, theirs, ROWS)
        torch_step(twin, theirs, ROWS)
    assert_allclose(weights(module), weights(twin), atol=1e-5)


@pytest.mark.parametrize("hot", [[1, 0, 1, 1, 3], [1, 1, 1, 1, -1]], ids=["one-hot", "negative"])
def test_a_wide_first_layer_gives_the_same_whether_or_not_it_looks_columns_up(hot):
    rows = np.zeros((5, 200), np.float32)
    rows[range(5), [7, 0, 7, 199, 7]] = hot
    module = nn.Sequential(nn.Linear(200, 3), nn.Tanh(), nn.Linear(3, 2))
    twin = deepcopy(module)
    network, theirs = chooser()(module, th.optim.Adam(module.parameters())), th.optim.Adam(twin.parameters())
    for batch in (rows, rows[::-1].copy(), rows + 0.1):
        our_step(network, batch)
        torch_step(twin, theirs, batch)
        assert_allclose(module[0].weight.grad, twin[0].weight.grad, atol=1e-6)
    assert_allclose(weights(module), weights(twin), atol=1e-6)


@pytest.mark.parametrize("outputs", [(3, 1, 1), (1, 1)])
def test_networks_trained_together_keep_their_own_clipping_rate_and_step_count(outputs):
    modules = [nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, size)) for size in outputs]
    ours = [th.optim.Adam(module.parameters(), 0.01) for module in modules]
    torch_step(modules[0], ours[0], ROWS)
    twins, theirs = deepcopy((modules, ours))
    theirs[1].param_groups[0]["lr"] = 0.1
    mlps = [as_mlps(module, optimizer)[0] for module, optimizer in zip(modules, ours, strict=True)]
    assert can_stack(mlps)
    together, sizes = FlatNetwork(*mlps), (0.01, 100, 1)
    for _ in range(3):
        together.backward(np.reshape(sizes[: len(mlps)], (-1, 1, 1)) * together.forward(ROWS))
        together.step(0.5, (None, 0.1, None))
        for twin, optimizer, size in zip(twins, theirs, sizes, strict=False):
            torch_step(twin, optimizer, ROWS, size)
    assert_allclose(weights(nn.ModuleList(modules)), weights(nn.ModuleList(twins)), atol=1e-5)


def tie_weights(module, optimizer):
    module[4].weight = module[2].weight


CHANGES = {
    "in place": (FlatNetwork, lambda module, _: module[-1].bias.data.add_(1)),
    "new data": (FlatNetwork, lambda module, _: setattr(module[-1].bias, "data", th.ones(4))),
    "another activation": (FlatNetwork, lambda module, _: module.__setitem__(3, nn.Tanh())),
    "optimiser reset": (FlatNetwork, lambda _, optimizer: optimizer.state.clear()),
    "optimiser loaded": (FlatNetwork, lambda _, optimizer: optimizer.load_state_dict(deepcopy(optimizer.state_dict()))),
    "new rate": (FlatNetwork, lambda _, optimizer: optimizer.param_groups[0].update(lr=0.1)),
    "unknown layer": (AutogradNetwork, lambda module, _: module.__setitem__(3, nn.GELU())),
    "added layer": (AutogradNetwork, lambda module, _: module.append(nn.Sigmoid())),
    "frozen": (AutogradNetwork, lambda module, _: module[0].requires_grad_(False)),
    "tied": (AutogradNetwork, tie_weights),
    "forward hook": (AutogradNetwork, lambda module, _: module[2].register_forward_hook(lambda m, x, y: 2 * y)),
    "gradient hook": (AutogradNetwork, lambda module, _: module[2].weight.register_hook(lambda gradient: -gradient)),
    "own forward": (AutogradNetwork, lambda module, _: setattr(module[3], "forward", th.sin)),
    "step hook": (
        AutogradNetwork,
        lambda module, optimizer: optimizer.register_step_post_hook(lambda *_: module[0].bias.data.zero_() is None),
    ),
}


@pytest.mark.parametrize(("back_end", "change"), CHANGES.values(), ids=CHANGES)
def test_a_network_that_is_altered_between_two_steps_goes_on_as_in_torch(back_end, change):
    module, twin, backend = every_layer(), every_layer(), chooser()
    ours, theirs = (th.optim.Adam(each.parameters(), 0.01) for each in (module, twin))
    for step in range(3):
        if step == 1:
            change(module, ours)
            change(twin, theirs)
        ours.zero_grad(set_to_none=False)
        our_step(backend(module, ours), ROWS)
        torch_step(twin, theirs, ROWS)
    assert type(backend(module, ours)) is back_end
    assert_allclose(weights(module), weights(twin), atol=1e-5)


def test_a_copy_follows_its_own_weights():
    module, backend = every_layer(), chooser()
    before = backend(module, None).predict(ROWS)
    copied_module, copied_backend = deepcopy((module, backend))
    copied_module[-1].bias.data.add_(1)
    assert_allclose(copied_backend(copied_module, None).predict(ROWS), before + 1, atol=1e-6)
    assert_allclose(backend(module, None).predict(ROWS), before)


@pytest.mark.parametrize("optimizer_class", [th.optim.Adam, th.optim.SGD])
def test_a_nan_gradient_stops_before_it_reaches_the_weights(optimizer_class):
    module = every_layer()
    with pytest.raises(FloatingPointError, match="gradient"):
        our_step(chooser()(module, optimizer_class(module.parameters())), ROWS, np.nan)
    assert np.isfinite(weights(module)).all()


# Found before any test runs, since dm_control's tasks bring SciPy's own copy along later.
NUMPYS_BLAS = ThreadpoolController().select(user_api="blas")


def test_blas_gets_its_threads_back():
    def threads():
        return {library["num_threads"] for library in NUMPYS_BLAS.info()}

    with threadpool_limits(2, "blas"):
        before = threads()
        with one_blas_thread():
            with one_blas_thread():
                pass
            assert threads() <= {1}
        assert threads() == before


@pytest.mark.parametrize("first", [nn.ReLU, nn.Tanh, nn.ELU, partial(nn.LayerNorm, 4)])
@pytest.mark.parametrize("second", [nn.ReLU, nn.Tanh, nn.LeakyReLU, partial(nn.LayerNorm, 4)])
def test_layers_give_torchs_gradients_in_any_order(first, second):
    th.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 4), first(), second(), nn.Linear(4, 3))
    (expected,) = th.autograd.grad(module(th.from_numpy(ROWS)).square().sum() / 2, module[0].weight)
    network = chooser()(module, th.optim.Adam(module.parameters()))
    network.backward(network.forward(ROWS))
    assert_allclose(module[0].weight.grad, expected, rtol=1e-3, atol=1e-4)


def test_leaving_out_a_grids_unused_columns_changes_no_output_or_gradient():
    extractor = GridExtractor(spaces.Box(0, 255, (3, 7, 7), np.uint8))
    views = np.random.default_rng(0).integers(2, size=(100, 3, 7, 7), dtype=np.uint8)
    module = nn.Sequential(nn.Linear(980, 4), nn.ReLU(), nn.Linear(4, 1))
    expected = module(extractor(th.tensor(views[10:30]).float()))
    (gradient,) = th.autograd.grad(expected.sum(), module[0].weight)
    network = FlatNetwork(Mlp(extractor.encode, list(module), th.optim.Adam(module.parameters())))
    inputs = network.encode(views)[10:30]
    assert inputs.shape == (20, 6 * 49)
    np.testing.assert_allclose(network.forward(inputs), expected.detach(), atol=1e-6)
    network.backward(np.ones((20, 1)))
    np.testing.assert_allclose(module[0].weight.grad, gradient, atol=1e-5)
