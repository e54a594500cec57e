import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyfedpriv import InputError
from pyfedpriv.core import limits
from pyfedpriv.federated.averaging import plain_mean
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.mpc.shares import LARGEST, SCALE, deal, split
from pyfedpriv.settings.protocols import PROTOCOLS


@given(count=st.sampled_from([0, 1, 4095, 4096, 9000]), weight=st.floats(0, 1), kind=st.sampled_from(["f4", "f8"]))
def test_shares_add_up_to_the_encoded_value(count, weight, kind):
    values = np.random.default_rng(count).normal(0, 1e3, count).astype(kind)
    expected = [round(value * (weight * SCALE)) % 2**64 for value in values.tolist()]
    assert [sum(own) % 2**64 for own in np.stack(split(values, weight, "w"), 1).tolist()] == expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_what_one_party_holds_is_fresh_noise(protocol):
    held = []
    for _ in range(2):
        np.random.seed(0)
        torch.manual_seed(0)
        held += [np.add.reduce(own) for own in deal(split(np.zeros(20_000), 1, "w"), protocol)]
    assert len(np.unique(held[0::3])) == 40_000
    for shares in held:
        bits = np.unpackbits(shares.view(np.uint8)).reshape(-1, 64).mean(0)
        assert np.abs(bits - 0.5).max() < 0.03  # Over eight deviations.


@given(
    weights=st.lists(st.integers(1, 10**9), min_size=2, max_size=8),
    scale=st.sampled_from([1e-9, 1, 1e4, 1e7]),
    protocol=st.sampled_from(list(PROTOCOLS)),
)
def test_the_mean_is_within_1e_7_of_float64(weights, scale, protocol):
    torch.manual_seed(0)
    states = [
        {
            "weight": (torch.rand(300, 250) * 2 - 1).T * scale,
            "double": torch.rand(3, dtype=torch.float64) * scale,
            "half": torch.rand(2, 2).bfloat16(),
            "counter": torch.randint(10**6, ()),
            "flags": torch.rand(5) > 0.5,
            "empty": torch.zeros(0, 3),
        }
        for _ in weights
    ]
    torch.testing.assert_close(local_mean(states, weights, protocol), plain_mean(states, weights), rtol=0, atol=1e-7)


def test_the_worst_rounding_of_the_most_clients():
    value = torch.tensor([0.499 / SCALE * limits.CLIENTS], dtype=torch.float64)
    mean = local_mean([{"w": value}] * limits.CLIENTS, [1] * limits.CLIENTS)
    assert 5e-8 < (mean["w"] - value).abs().item() < 1e-7


def test_the_largest_values_do_not_wrap():
    value = torch.tensor([LARGEST - 4, 4 - LARGEST])
    assert torch.equal(local_mean([{"w": value}] * 4, [1] * 4)["w"].float(), value)


@pytest.mark.parametrize(
    ("bad", "saying"), [("nan", "NaN"), ("-inf", "infinity"), (LARGEST, "overflow"), (-1e30, "overflow")]
)
def test_what_does_not_fit_is_refused_by_name(bad, saying):
    value = torch.zeros(70_000)
    value[-1] = float(bad)
    with pytest.raises(InputError, match=f"layer.weight .*{saying}"):
        local_mean([{"layer.weight": torch.zeros(70_000)}, {"layer.weight": value}], [1000, 1])
