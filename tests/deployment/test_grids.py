"""The opened mean of clients whose values lie on a grid tells no more than a mean of floats does."""

import copy
import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from pyfedpriv import InputError
from pyfedpriv.core.update import rounded_like
from pyfedpriv.deployment.clients.contributor import Contributor
from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.statements import Start
from pyfedpriv.mpc.grids import narrowed
from pyfedpriv.mpc.local import local_mean

SAMPLES = {"ada": 412, "ben": 655, "cy": 1031}
WEIGHTS = torch.tensor(list(SAMPLES.values())).double() / sum(SAMPLES.values())


@pytest.fixture
def shared(hosts):
    """What each client shares of its state, and the mean that the servers open."""

    def share(model, afters, round=1, **settings):
        hosts.configure(**settings)
        before, deployment, values = model.state_dict(), read_deployment(Path("fleet.toml")), []
        for name, after in zip(SAMPLES, afters, strict=True):
            client = Contributor(deployment, name)
            defend = partial(client.defended, model, before)
            values.append(client.contribution(Start("", round, "", ""), before, after, defend, ["weight"]).values)
        return values, local_mean(values, list(SAMPLES.values()))

    torch.manual_seed(0)
    return share


def split_rightly(change, gaps, levels):
    """The share of entries for which a search among all clients' levels, up to 3 gaps away, finds the true ones."""
    choices = torch.tensor(list(itertools.product(range(-3, 4), repeat=3)))
    nearest = (change.reshape(-1, 1) - choices.double() @ (WEIGHTS * gaps)).abs().argmin(1)
    return (choices[nearest] == levels.reshape(3, -1).T).all(1).double().mean()


@pytest.mark.parametrize(
    ("kind", "sent_as"),
    [
        (torch.int64, torch.int64),
        *((kind, sent) for kind in (torch.bfloat16, torch.float16) for sent in (kind, torch.float32)),
    ],
)
def test_a_mean_of_narrow_floats_or_counters_cannot_be_split(shared, kind, sent_as):
    gap, start = (torch.finfo(kind).eps, 1.5) if kind.is_floating_point else (1, 100)
    model, levels = nn.Linear(1, 1), torch.randint(-3, 4, (3, 2000))
    model.register_buffer("grid", torch.full((2000,), start, dtype=sent_as))
    model.register_buffer("frozen", torch.randn(50).to(kind).to(sent_as))
    afters = [model.state_dict() | {"grid": (start + gap * own.double()).to(sent_as)} for own in levels]
    plain = local_mean(afters, list(SAMPLES.values()))
    values, mean = shared(model, afters)
    assert split_rightly(plain["grid"] - start, gap, levels) > 0.9
    assert split_rightly(mean["grid"] - start, gap, levels) < 0.06
    assert (mean["grid"] - plain["grid"]).abs().max() < gap / 2
    assert rounded_like(mean, model.state_dict())["frozen"].equal(model.frozen)
    assert shared(model, afters)[0][0]["grid"].equal(values[0]["grid"])  # A repeat cannot be averaged.


@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16])
def test_equal_narrow_values_have_that_value_as_their_mean(shared, kind):
    model = nn.Linear(600, 1, bias=False).to(kind)
    weight = torch.cat([torch.randn(200), 2.0 ** torch.randint(-9, 9, (200,)), -torch.ones(199), torch.zeros(1)])
    after = {"weight": weight[None].to(kind)}
    assert rounded_like(shared(model, [after] * 3)[1], after)["weight"].equal(after["weight"])


def test_the_guidance_of_a_narrow_model_lies_on_no_grid(shared):
    model = nn.Linear(2000, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    afters = [{"weight": model.weight + torch.randint(4, (1, 2000)) / 128} for _ in SAMPLES]
    values, _ = shared(model, [{"weight": after["weight"].bfloat16()} for after in afters], round=0)
    assert len(values[0]["weight"].unique()) > 1900


def test_a_quantised_mean_cannot_be_split(shared):
    model, levels = nn.Linear(2000, 1, bias=False), torch.randint(-3, 4, (3, 1, 2000))
    gaps = torch.tensor([0.011, 0.0137, 0.0093])
    afters = [{"weight": model.weight + gap * own} for gap, own in zip(gaps, levels, strict=True)]
    plain = local_mean(afters, list(SAMPLES.values()))["weight"] - model.weight
    change = shared(model, afters, defence="quantise:bits=3")[1]["weight"] - model.weight
    assert split_rightly(plain, gaps, levels) > 0.9 and split_rightly(change, gaps, levels) < 0.06
    assert (change - plain).mean().abs() < 3e-4


def test_no_entry_of_a_top_k_mean_is_one_client_s_alone(shared):
    model, changes = nn.Linear(2000, 1), torch.randn(3, 1, 2000)
    afters = [model.state_dict() | {"weight": model.weight + change} for change in changes]
    values, mean = shared(model, afters, defence="topk:keep=0.05")
    opened, largest = mean["weight"] - model.weight, changes[0].abs() >= changes[0].abs().quantile(0.951)
    torch.testing.assert_close(values[0]["weight"][largest], afters[0]["weight"][largest])
    error_of_floats = (WEIGHTS[1:] @ changes[1:, 0].double()).std()
    assert opened.all() and (opened - WEIGHTS[0] * changes[0])[largest].std() > 0.9 * error_of_floats
    assert values[0]["bias"].equal(model.bias)


def test_tied_tensors_stay_tied_and_simple_floats_stay_exact(shared):
    model = nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9)).bfloat16()
    model[1].weight = model[0].weight
    trained = copy.deepcopy(model)
    trained[0].weight.data += 1
    _, mean = shared(model, [trained.state_dict()] * 3)
    assert mean["0.weight"].equal(mean["1.weight"])
    assert narrowed(torch.arange(100.0) / 4).dtype == narrowed(torch.randn(100)).dtype == torch.float32


def test_a_complex_state_is_refused(shared):
    model = nn.Linear(2, 2, bias=False)
    with pytest.raises(InputError, match="complex numbers in weight"):
        shared(model, [{"weight": model.weight * 1j}] * 3)
