"""Single images' gradients for a batch of 10: unmixing's one backward pass, against DP-SGD's loop over the images."""

import timeit

import numpy as np
import torch

from pyfedpriv import Task, Update
from pyfedpriv.attacks.unmixing.probe import Probe
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Batch
from pyfedpriv.models import build_segmenter
from pyfedpriv.settings import Network


def measure(width: int, depth: int) -> str:
    task = Task(build_segmenter(Network(width=width, depth=depth, norm="group")), (1, 64, 64))
    before, images = snapshot(task.model), np.random.default_rng(0).random((10, 64, 64), np.float32)
    probe = Probe(task, Update(before, {name: value + 1 for name, value in before.items()}), torch.device("cpu"))

    def loop() -> None:
        for image in torch.from_numpy(images)[:, None, None]:
            torch.autograd.grad(task.loss(task.logits(image), image.round()), list(task.model.parameters()))

    one, each = (
        min(timeit.repeat(run, number=1, repeat=4)) for run in (lambda: probe(Batch(images, images > 0.5)), loop)
    )
    return f"Width {width}, depth {depth}: {1000 * one:.0f} ms in one pass, {1000 * each:.0f} ms in a loop"


if __name__ == "__main__":
    print(measure(8, 3), measure(64, 4), sep="\n")
