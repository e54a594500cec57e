import copy
import json
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from pyfedpriv import InputError, Task, apply_defence, read_update
from pyfedpriv.defences import parse_defence, spec
from pyfedpriv.defences.payload import Payload
from pyfedpriv.defences.randomness import keyed_bytes
from pyfedpriv.federated.averaging import plain_mean
from pyfedpriv.federated.local import Client, train_locally
from pyfedpriv.federated.loop import Federation
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.settings import Training

MODELS = """
from torch import nn
def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 12))
def normed():
    return nn.Sequential(nn.Conv2d(3, 4, 3, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 12))
"""


@pytest.fixture(scope="module")
def round():
    """A model with a frozen layer, a tied one and BatchNorm, and its states before and after."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 100), nn.BatchNorm1d(100), nn.Linear(100, 100), nn.Linear(100, 100))
    model[0].requires_grad_(False)
    model[3].weight = model[2].weight
    before, trained = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    trained(torch.randn(8, 4) * 3).square().mean().backward()
    torch.optim.SGD(trained.parameters(), 1).step()
    return model, before, trained.state_dict()


def change(before, after, names):
    return torch.cat([(after[name] - before[name]).flatten() for name in names])


TRAINED = ["1.weight", "1.bias", "2.weight", "2.bias", "3.bias"]
STATISTICS = ["1.running_mean", "1.running_var"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" Noise : Sigma = 1e+2 , clip=.5 ", "noise:sigma=100,clip=0.5"),
        ("secure+quantize:bits=4 + topk+LOCAL_BN", "local-bn+quantise:bits=4+topk:keep=0.01+secure"),
        ("DP-SGD", "dpsgd:sigma=1,clip=1,delta=1e-05"),
        ("None", "none"),
    ],
)
def test_a_defence_is_read_as_it_is_typed(typed, meant):
    assert str(parse_defence(typed)) == meant
    assert parse_defence(meant) == parse_defence(typed)


@pytest.mark.parametrize(
    ("typed", "saying"),
    [
        ("blur", "no defence 'blur'. Choose from cover:keep=imaging, dpsgd"),
        ("noise+", "no defence ''"),
        ("noise:sigma=0,01", "cannot be read at '01'. noise takes sigma and clip"),
        ("noise:sigma=1,sigma=2", "cannot be read"),
        ("noise:sigma=-1", "sigma must be at least 0"),
        ("noise:sigma=nan", "a finite number"),
        ("topk:keep=5", "keep must be at most 1"),
        ("quantise:bits=2.5", "quantise takes bits"),
        ("secure:clients=3", "secure takes no strength"),
        ("topk+topk:keep=0.5", "twice"),
    ],
)
@pytest.mark.parametrize("command", [("simulate", "--client", "a"), ("train",), ("defend", "--priors", "a")])
def test_a_bad_defence_is_refused_before_anything_is_read(cli, command, typed, saying):
    cli.fails(*command, "--defence", typed, "--out", "out", saying=saying)


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(spec, "find_spec", lambda name: None)
    cli.fails("train", "--defence", "dpsgd", "--out", "out", saying="'pyfedpriv[opacus]'`, or choose from")


def test_clipping_covers_parameters_and_buffers_together(round):
    model, before, after = round
    whole = change(before, after, TRAINED + STATISTICS)
    sent = apply_defence("noise:sigma=0,clip=0.5", *round)
    torch.testing.assert_close(change(before, sent, TRAINED + STATISTICS), whole * 0.5 / whole.norm())
    torch.testing.assert_close(apply_defence("noise:sigma=0,clip=1e5", *round)["2.bias"], after["2.bias"])
    copy.deepcopy(model).load_state_dict(sent)


def test_noise_is_fresh_and_covers_all_that_is_sent(round):
    _, before, after = round
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        draws.append(sent := apply_defence("noise:sigma=0.01", *round))
    assert not draws[0]["2.bias"].equal(draws[1]["2.bias"])
    assert change(after, sent, TRAINED).std().item() == pytest.approx(0.01, rel=0.05)
    assert change(after, sent, STATISTICS).std().item() == pytest.approx(0.01, rel=0.35)
    assert sent["3.weight"].equal(sent["2.weight"])  # Two copies with noise of their own could be averaged.
    assert all(sent[name].equal(before[name]) for name in ("0.weight", "0.bias", "1.num_batches_tracked"))
    assert apply_defence("noise:sigma=100", *round)["1.running_var"].min() == 0


@given(keep=st.floats(1e-5, 1))
def test_topk_sends_the_largest_changes(round, keep):
    _, before, after = round
    sent = apply_defence(f"topk:keep={keep!r}", *round)
    whole, found = (change(before, state, TRAINED).abs().sort().values for state in (after, sent))
    whole[: len(whole) - int(np.ceil(keep * len(whole)))] = 0
    torch.testing.assert_close(found, whole, rtol=0, atol=2e-7)
    torch.testing.assert_close(sent["1.running_mean"], after["1.running_mean"])


@pytest.mark.parametrize("bits", [2, 4])
def test_quantising_uses_few_levels_and_is_right_on_average(round, bits):
    _, before, after = round
    true = after["2.bias"] - before["2.bias"]
    draws = torch.stack([apply_defence(f"quantise:bits={bits}", *round)["2.bias"] for _ in range(200)])
    levels = (draws - before["2.bias"]) / (gap := true.abs().max() / (2 ** (bits - 1) - 1))
    torch.testing.assert_close(levels, levels.round(), rtol=0, atol=1e-3)
    assert len(levels.round().unique()) < 2**bits
    assert (levels.mean(0) - true / gap).abs().max() < 0.25  # Seven deviations.


def test_local_statistics_stay_at_home(round):
    _, before, after = round
    sent = apply_defence("local-bn", *round)
    assert all(sent[name].equal(before[name]) for name in (*STATISTICS, "1.num_batches_tracked"))
    assert all(sent[name].equal(after[name]) for name in TRAINED)
    with pytest.raises(InputError, match="this model has none"):
        apply_defence("local-bn", nn.Linear(1, 1), before, after)
    with pytest.raises(InputError, match="neither applies to a finished update"):
        apply_defence("secure", *round)


@pytest.mark.parametrize("defence", ["local-bn", "local-bn+noise:sigma=0.01"])
def test_the_client_s_own_statistics_in_before_stay_at_home_too(round, defence):
    model, first, before = round
    sent = apply_defence(defence, model, before, {name: value + 1 for name, value in before.items()})
    assert all(sent[name].equal(first[name]) for name in (*STATISTICS, "1.num_batches_tracked"))


@pytest.mark.parametrize("defence", ["local-bn", "noise:sigma=0.001", "topk:keep=0.5", "quantise"])
def test_a_frozen_layer_that_moved_is_sent_and_defended(round, defence):
    model, before, after = round
    sent = apply_defence(defence, model, before, after := after | {"0.weight": before["0.weight"] + 0.19})
    torch.testing.assert_close(sent["0.weight"], after["0.weight"], rtol=0, atol=0.01)
    assert sent["0.bias"].equal(before["0.bias"])
    assert "noise" not in defence or (sent["0.weight"] - after["0.weight"]).std() > 0.0005


def test_a_layer_that_only_the_recipe_thaws_reaches_the_global_model():
    def recipe(model, images, labels):
        model.bias.data += 0.19

    model = nn.Linear(2, 2)
    start = model.bias.requires_grad_(False).clone()
    client = Client(torch.zeros(1, 1, 1, 2), torch.zeros(1))
    federation = Federation(Task(model, (2,), train=recipe), [client], Training(defence="quantise"), 0)
    federation.step()
    torch.testing.assert_close(federation.state["bias"], start + 0.19, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("value", "aggregate", "saying"),
    [
        (torch.ones(2, dtype=torch.complex64), plain_mean, "complex numbers in odd"),
        (torch.tensor([0, -torch.inf]), plain_mean, "infinity in odd before any training"),
        (torch.tensor([0, -1e9]), local_mean, "or more, in odd before any training"),
    ],
)
def test_weights_that_cannot_be_averaged_are_refused_with_the_cause(value, aggregate, saying):
    model = nn.Linear(2, 2)
    model.register_buffer("odd", value)
    with pytest.raises(InputError, match=saying):
        Federation(Task(model, (2,)), [], Training(), 0, aggregate)


@pytest.mark.parametrize(
    ("defence", "count"),
    [
        ("none", 4 * (10_400 + 201)),
        ("local-bn+topk:keep=0.01", 104 * 8),
        ("local-bn+topk:keep=0.01+noise", 4 * 10_400),
        ("local-bn+quantise:bits=2", 10_400 // 4 + 4 * 5),
        ("secure", 48 * (10_400 + 201)),
    ],
)
def test_bytes_sent(round, defence, count):
    assert Payload(round[0], parse_defence(defence)).bytes_sent() == count


def test_a_private_step_is_the_mean_of_clipped_gradients_plus_noise():
    pytest.importorskip("opacus")
    torch.manual_seed(0)
    start, client = nn.Linear(500, 4, bias=False), Client(torch.randn(6, 500), torch.randn(6, 4))
    each = 0.5 * (start(client.images) - client.labels).detach()[:, :, None] * client.images[:, None]
    clipped = (each * (22 / each.norm(dim=(1, 2), keepdim=True)).clamp(max=1)).mean(0)
    assert (each.norm(dim=(1, 2)) > 22).any() and (each.norm(dim=(1, 2)) < 22).any()
    for sigma in (0.01, 2):
        task = Task(copy.deepcopy(start), (500,), nn.functional.mse_loss)
        training = Training(algorithm="fedsgd", rate=1, defence=f"dpsgd:sigma={sigma},clip=22")
        train_locally(task, client, training, np.random.default_rng(0))
        noise = (start.weight - task.model.weight - clipped).detach()
        assert noise.std().item() == pytest.approx(sigma * 22 / 6, rel=0.06)


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_dpsgd_moves_each_weight_as_plain_training_does_in_any_memory_layout(optimiser):
    """The images are alike, so that clipping only scales their mean gradient and the noise is far below it."""
    pytest.importorskip("opacus")
    torch.manual_seed(0)
    start = nn.Conv2d(6, 8, 3)
    client, moves = Client(torch.randn(6, 5, 5).repeat(200, 1, 1, 1), torch.randn(8, 3, 3).repeat(200, 1, 1, 1)), []
    for defence in (None, "dpsgd:sigma=0.01,clip=0.1"):
        task = Task(copy.deepcopy(start).to(memory_format=torch.channels_last), (6, 5, 5), nn.functional.mse_loss)
        training = Training(algorithm="fedsgd", optimiser=optimiser, defence=defence)
        train_locally(task, client, training, np.random.default_rng(0))
        moves.append((task.model.weight - start.weight).flatten())
    assert torch.cosine_similarity(*moves, dim=0) > 0.995


@pytest.mark.parametrize("form", [dict, lambda state: [value.numpy() for value in state.values()]])
def test_what_read_update_refuses_is_refused_in_the_same_words(round, form):
    model, before, after = round
    for states, saying in (((after, after), "copy the first"), ((after, before), "look swapped")):
        states = [form(state | {"1.num_batches_tracked": state["1.num_batches_tracked"] + 5}) for state in states]
        with pytest.raises(InputError, match=saying) as reading:
            read_update(model, *states)
        with pytest.raises(InputError) as defending:
            apply_defence("local-bn", model, *states)
        assert str(defending.value) == str(reading.value)


def test_files_and_lists_are_defended_as_state_dicts_are(round, tmp_path):
    model, *states = round
    expected, paths = apply_defence("local-bn+topk:keep=0.1", *round), [tmp_path / "0.pt", str(tmp_path / "1.pt")]
    for state, path in zip(states, paths, strict=True):
        torch.save({f"module.{name}": value for name, value in state.items()}, path)
    for weights in (paths, [[value.numpy() for value in state.values()] for state in states]):
        sent = apply_defence("local-bn+topk:keep=0.1", model, *weights)
        torch.testing.assert_close(sent, expected, rtol=0, atol=0)
        assert list(sent) == list(model.state_dict())


def test_statistics_that_before_lacks_never_come_from_the_trained_model(round):
    model, before, after = round
    weights = [{name: value for name, value in state.items() if name not in STATISTICS} for state in (before, after)]
    assert apply_defence("local-bn", model, *weights).keys() == weights[1].keys()
    with pytest.raises(InputError, match=r"before lacks 1\.running_mean"):
        apply_defence("local-bn", model, weights[0], after)
    with pytest.raises(InputError, match="would overflow"):
        apply_defence("noise:sigma=1e6", model, before, {name: value.half() for name, value in after.items()})


@pytest.fixture
def train(cli):
    Path("models.py").write_text(MODELS)
    return lambda model: ("train", "--model", f"models.py:{model}", "--size", 8, "--clients", 4, "--out", "out")


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_is_opacus_s_for_the_steps_really_taken(cli, train, monkeypatch):
    """Each client has 240 images, so batches of 100 make 3 steps an epoch, each on a third of them. It explores for
    1 epoch, and then trains 2 rounds of 2: 15 steps."""
    opacus = pytest.importorskip("opacus")
    batches, step = [], opacus.optimizers.DPOptimizer.pre_step
    monkeypatch.setattr(
        opacus.optimizers.DPOptimizer, "pre_step", lambda self: (batches.append(len(self.grad_samples[0])), step(self))
    )
    flags = "--algorithm", "fedlex", "--batch-size", 100, "--rounds", 2, "--epochs", 2, "--defence", "dpsgd:sigma=1.5"
    done = cli(*train("plain"), *flags)
    assert len(batches) == 4 * 15
    assert np.mean(batches) == pytest.approx(80, abs=4) and len(set(batches)) > 5
    accountant = opacus.accountants.RDPAccountant()
    for _ in range(15):
        accountant.step(noise_multiplier=1.5, sample_rate=1 / 3)
    privacy = json.loads(Path("out/result.json").read_text())["privacy"]
    assert privacy["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-9)
    assert "does not hide which class a client holds" in done.stdout
    assert "DP-SGD spent epsilon" in done.stdout and "simulation" not in done.stdout + privacy["protects"]


@pytest.mark.parametrize("defence", ["dpsgd", "noise"])
def test_train_s_noise_is_the_system_s_unless_a_seed_is_given(cli, train, defence):
    pytest.importorskip("opacus")

    def run(*flags):
        done = cli(*train("plain"), "--keep=0.05", "--rounds=1", f"--defence={defence}", "--force", *flags)
        return Path("out/model.safetensors").read_bytes(), done.output

    assert run()[0] != run()[0]
    weights, said = run("--seed=0")
    assert weights == run("--seed=0")[0]
    assert "epsilon" not in said and json.loads(Path("out/result.json").read_text())["privacy"] is None


def test_no_epsilon_is_claimed_if_earlier_rounds_had_seeded_noise(cli, train, monkeypatch):
    pytest.importorskip("opacus")
    flags = *train("plain"), "--keep=0.05", "--rounds=2", "--defence=dpsgd"
    with monkeypatch.context() as patch:
        step = Federation.step
        patch.setattr(Federation, "step", lambda self: step(self) if self.round == 0 else sys.exit(3))
        cli(*flags, "--seed=0", code=3)
    said = cli(*flags).output
    assert "unfinished training" in said and "no guarantee" in said and "epsilon" not in said


class Recording(nn.Linear):
    """It keeps a moving average of its input: in a buffer that is saved or one that is not, or in a frozen weight."""

    def __init__(self, kind):
        super().__init__(4, 2)
        if kind == "parameter":
            self.average = nn.Parameter(torch.zeros(4), requires_grad=False)
        else:
            self.register_buffer("average", torch.zeros(4), persistent=kind != "unsaved")
        self.rate = 0 if kind == "constant" else 0.1

    def forward(self, images):
        self.average.data = self.average.lerp(images.mean(0), self.rate)
        return super().forward(images - self.average)


@pytest.mark.parametrize("kind", ["buffer", "unsaved", "parameter", "constant"])
def test_dpsgd_refuses_a_model_that_records_its_input(kind):
    pytest.importorskip("opacus")
    task, client = Task(Recording(kind), (4,), nn.functional.mse_loss), Client(torch.randn(6, 4), torch.randn(6, 2))
    federation = Federation(task, [client], Training(defence="dpsgd"), 0)
    with nullcontext() if kind == "constant" else pytest.raises(InputError, match="it writes to average"):
        federation.step()


def test_dpsgd_never_puts_the_same_noise_on_other_gradients():
    pytest.importorskip("opacus")
    client = Client(torch.ones(8, 100), torch.ones(8, 50))

    def trained(dropout_seed):
        model = nn.Sequential(nn.Dropout(), nn.Linear(100, 50, bias=False))
        nn.init.zeros_(model[1].weight)
        torch.manual_seed(dropout_seed)
        task, training = Task(model, (100,), nn.functional.mse_loss), Training(algorithm="fedsgd", defence="dpsgd")
        train_locally(task, client, training, np.random.default_rng(0), secret=keyed_bytes(b"key", []))
        return model[1].weight.detach().flatten()

    assert trained(0).equal(trained(0))
    assert torch.corrcoef(torch.stack([trained(0), trained(1)]))[0, 1].abs() < 0.1


def test_dpsgd_refuses_batchnorm_with_the_way_out(cli, train):
    pytest.importorskip("opacus")
    cli.fails(*train("normed"), "--defence", "dpsgd", saying="Use GroupNorm")


def test_train_combines_defences_and_saves_a_model_that_works(cli, train):
    cli(
        *train("normed"),
        "--rounds",
        3,
        "--rate",
        0.03,
        "--alpha",
        10,
        "--defence",
        "topk:keep=0.5",
        "--defence",
        "local-bn",
    )
    result = json.loads(Path("out/result.json").read_text())
    assert result["settings"]["defence"] == "local-bn+topk:keep=0.5"
    assert result["accuracy"] > 0.2
    assert load_file("out/model.safetensors")["1.running_mean"].all()
