"""Times breaching's optimisation attack on one case, in an environment that has breaching. Run by inversion.py."""

import json
import sys
import time
from itertools import pairwise, product
from types import SimpleNamespace
from typing import Any

import breaching
import torch
from measuring import peak_gb, spread, versions
from torch.optim.optimizer import register_optimizer_step_post_hook

from pyfedpriv.models import build_segmenter
from pyfedpriv.settings import Network

_WARM_UP = 4


def iteration_seconds(
    saved: dict[str, Any], device: torch.device, layout: torch.memory_format, jit: str
) -> list[float]:
    """From one optimiser step to the next, so that its set-up and final scoring are not counted."""
    model = build_segmenter(Network(**saved["network"]))
    model.load_state_dict(saved["before"])
    config = breaching.get_attack_config("invertinggradients")
    config.regularization.total_variation.scale = 0  # It assumes three channels. This only saves it time.
    slow = device.type == "cpu" and saved["masks"][0].numel() > 64 * 64
    config.optim.max_iterations, config.impl.JIT = _WARM_UP + (10 if slow else 20), jit
    setup = {"device": device, "dtype": torch.float32}
    attacker = breaching.attacks.prepare_attack(model, torch.nn.BCEWithLogitsLoss(), config, setup)
    attacker.memory_format = layout
    mask, names = saved["masks"][:1].to(device), [name for name, _ in model.named_parameters()]
    metadata = SimpleNamespace(shape=mask.shape[1:], modality="vision", mean=[0.0], std=[1.0])
    # Given buffers, breaching puts the model in evaluation mode.
    buffers = [saved["before"][name] for name, _ in model.named_buffers()] if saved["statistics"] == "running" else None
    payload = {"parameters": [saved["before"][name] for name in names], "buffers": buffers, "metadata": metadata}
    shared = {
        "gradients": [(saved["before"][name] - saved["sent"][name]).to(device) / 0.01 for name in names],
        "buffers": None,
        "metadata": {"num_data_points": 1, "labels": mask, "local_hyperparams": None},
    }
    moments: list[float] = []  # breaching waits for the device in every iteration.
    with register_optimizer_step_post_hook(lambda *_: moments.append(time.perf_counter())):
        attacker.reconstruct([payload], [shared], {})
    return [end - start for start, end in pairwise(moments[_WARM_UP:])]


def main(path: str, name: str, device_name: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    torch.backends.cudnn.benchmark = True
    saved, device = torch.load(path, weights_only=True), torch.device(device_name)
    layouts = {"contiguous": torch.contiguous_format}
    if saved["network"]["architecture"] == "unet" or device.type == "cuda":  # See `build_segmenter`.
        layouts["channels last"] = torch.channels_last
    tried = [
        {"variant": f"{layout}, JIT {jit}", **spread(iteration_seconds(saved, device, layouts[layout], jit))}
        for layout, jit in product(layouts, ("off", "trace"))
    ]
    print(json.dumps(min(tried, key=lambda entry: entry["ms"]) | {"peak_gb": peak_gb(device), "versions": versions()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
