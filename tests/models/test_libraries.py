"""Segmenters from other libraries, through `attack` and `records`. Each skips unless its library is installed."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import pyfedpriv
from pyfedpriv.chips.sem.microscope import Microscope
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.examples import Examples

pytestmark = pytest.mark.filterwarnings("ignore")

# The library, and what builds the model from it.
MODELS = {
    "smp_unet": ("segmentation_models_pytorch", lambda smp: smp.Unet("resnet18", encoder_weights=None)),
    "monai_unet": ("monai.networks.nets", lambda nets: nets.UNet(2, 1, 1, (16, 32, 64), (2, 2), num_res_units=2)),
    "swin_unetr": ("monai.networks.nets", lambda nets: nets.SwinUNETR(1, 1, feature_size=12, spatial_dims=2)),
    "segformer": ("transformers", lambda hf: hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=2))),
}


def build(name):
    library, make = MODELS[name]
    torch.manual_seed(0)
    return make(pytest.importorskip(library))


def train(model, images, labels):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.randperm(len(images)).split(10):
        optimiser.zero_grad()
        if hasattr(model, "segformer"):
            loss = model(pixel_values=images[batch], labels=labels[batch, 0].long()).loss
        else:
            loss = functional.binary_cross_entropy_with_logits(model(images[batch]), labels[batch])
        loss.backward()
        optimiser.step()


@pytest.mark.parametrize("name", MODELS)
def test_attack_finds_the_class_and_records_the_images(name):
    model, generator = build(name), np.random.default_rng(3)
    classes = synthetic_priors(80, 64)
    priors, asked = {label: masks[:40] for label, masks in classes.items()}, classes["metal"][40:]
    images = Microscope.random(generator)(asked.pixels, generator).astype(np.float32)[:, None]
    task, before = pyfedpriv.make_task(model, priors, train=train), snapshot(model)
    held = torch.from_numpy(images[:20]).repeat(1, task.about["channels"], 1, 1)
    train(model.train(), held, torch.from_numpy(asked.pixels[:20])[:, None].float())
    update = pyfedpriv.read_update(model, before, snapshot(model))

    settings = pyfedpriv.Attack(
        unmixing=pyfedpriv.Unmixing(batches=3, replays=8, client_size=20),
        inversion=pyfedpriv.Inversion(per_class=2, iterations=2, tune=False),
    )
    verdicts = pyfedpriv.attack(task, update, priors, settings).verdicts
    assert [label for label, verdict in verdicts.items() if verdict == "present"] == ["metal"]

    candidates = Examples(list(asked.names), [()] * 40, [None] * 40, images, asked.pixels)
    assert pyfedpriv.records(task, update, candidates, members=asked.names[:20], client_size=20).metrics["auc"] > 0.9


def test_the_shards_of_save_pretrained_fit_the_model(tmp_path):
    model = build("segformer")
    before = {name: value * 0.9 if value.is_floating_point() else value for name, value in model.state_dict().items()}
    model.save_pretrained(tmp_path, max_shard_size="5MB")
    update = pyfedpriv.read_update(model, before, tmp_path)
    torch.testing.assert_close(update.before | update.sent, model.state_dict())
