import numpy as np
import pytest

from pyfedpriv.attacks.inversion.dice import binarise, dice
from pyfedpriv.audit.metrics import held_classes, membership_metrics
from pyfedpriv.audit.verdicts import decide
from pyfedpriv.federated.truth import Held

HIGH, LOW = np.linspace(0.7, 0.9, 10), np.linspace(0.4, 0.6, 10)


def test_post_processing_removes_specks_and_fills_holes():
    mask = np.zeros((1, 32, 32), bool)
    mask[:, :, :16] = True
    image = np.where(mask, 0.55, 0.3)
    image[0, 8, 6], image[0, 20, 26] = 0.3, 0.55
    for blur, morphology in ((5, 1), (1, 3)):
        assert np.array_equal(binarise(image[:, None], blur, morphology), mask)
    assert not np.array_equal(binarise(image[:, None], 1, 1), mask)


def test_dice():
    found, masks = np.array([[[1, 1, 0, 0]], [[0, 0, 0, 0]]], bool), np.array([[[0, 1, 1, 1]]] * 2, bool)
    assert dice(found, masks).tolist() == [0.4, 0]


def test_metrics_use_the_pooled_mean():
    scores, members = np.array([0.9, 0.8, 0.3, 0.7, 0.6, 0.0]), np.array([1, 1, 1, 0, 0, 0], bool)
    expected = {"accuracy": 0.5, "precision": 0.5, "recall": 2 / 3, "auc": 7 / 9}
    assert membership_metrics(scores, members) == pytest.approx(expected)
    assert membership_metrics(scores, members | True) is None


@pytest.mark.parametrize(
    ("scores", "resemblance", "present", "saying"),
    [
        ((LOW, HIGH), (0.2, 0.6), "b", "points to b"),
        ((LOW, HIGH), (0.0, 0.01), None, "does not resemble"),
        ((HIGH, HIGH + 0.001), (0.2, 0.6), None, "too close"),
        ((LOW[:1], HIGH[:1]), (0.2, 0.6), None, "too few"),
        ((LOW, HIGH), (0.6, 0.2), None, "nearer the gradient of a"),
    ],
)
def test_verdicts(scores, resemblance, present, saying):
    found, reason = decide(dict(zip("ab", scores, strict=True)), dict(zip("ab", resemblance, strict=True)))
    assert found == present
    assert saying in reason


def test_a_clients_class_is_its_name_or_else_its_masks(priors):
    prints = priors["diffusion"].fingerprints()[:2]
    assert held_classes([Held(["metal"], [], prints, None)], priors) == ["metal"]
    assert held_classes([Held(["lab"], [], prints, None)], priors) == ["diffusion"]
    assert held_classes([Held(["lab"], [], ["0"], None)], priors) == []
