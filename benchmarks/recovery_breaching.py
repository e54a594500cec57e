"""breaching's attacks on one update of the lab's classifier, each for so many seconds. `recovery.py` runs this."""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import breaching
import torch

sys.path.append(str(Path(__file__).with_name("lab")))
import model as models

# A preset, and a factor on its total variation.
SETTINGS = (("invertinggradients", 1), ("invertinggradients", 0.05), ("modern", 1), ("modern", 0.05))


def attack(case: dict, preset: str, factor: float, iterations: int) -> torch.Tensor:
    """It is told the true labels, and gets the images normalised as it expects."""
    config = breaching.get_attack_config(preset)
    config.optim.max_iterations, config.optim.callback = iterations, 10**9
    config.optim.warmup = min(config.optim.warmup, iterations // 10)
    config.regularization.total_variation.scale *= factor
    if "deep_inversion" in config.regularization:
        config.regularization.deep_inversion.scale = 0  # The model has no BatchNorm.
    model, mean, deviation = models.signs_plain(), 0.33, 0.27
    model.register_forward_pre_hook(lambda _, given: given[0] * deviation + mean)
    setup = {"device": torch.device("cpu"), "dtype": torch.float32}
    attacker = breaching.attacks.prepare_attack(model, torch.nn.CrossEntropyLoss(), config, setup)
    metadata = SimpleNamespace(shape=(3, 32, 32), modality="vision", mean=[mean] * 3, std=[deviation] * 3, classes=43)
    payload = {"parameters": case["weights"], "buffers": None, "metadata": metadata}
    known = {"num_data_points": len(case["labels"]), "labels": case["labels"], "local_hyperparams": None}
    found, _ = attacker.reconstruct(
        [payload], [{"gradients": case["gradients"], "buffers": None, "metadata": known}], {}
    )
    return (found["data"].detach() * deviation + mean).clamp(0, 1)


def main(path: str) -> None:
    case, found = torch.load(path, weights_only=True), {}
    for preset, factor in SETTINGS:
        attack(case, preset, factor, 3)
        start = time.perf_counter()
        attack(case, preset, factor, 40)
        iterations = round(40 * case["seconds"] / (time.perf_counter() - start))
        found[f"{preset}, total variation x {factor}"] = attack(case, preset, factor, iterations)
    torch.save(found, path)


main(sys.argv[1])
