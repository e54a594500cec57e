"""Lee et al.'s inversion with `recover`'s whitened cosine in place of their matching loss, as a sweep's `attack`."""

import torch
from torch import Tensor

from pyfedpriv import Task, Update
from pyfedpriv.attacks.inversion.objective import total_variation
from pyfedpriv.attacks.recovery.whitening import Match

# These were chosen on seed 0.
ITERATIONS = 80
RATE, SMOOTHING = 0.06, 0.6


def attack(task: Task, update: Update, masks: Tensor) -> Tensor:
    """An image for each prior's mask. The whitening is fitted to the gradients of the first, random images."""
    change = update.difference(task.model)
    weights = [task.model.get_parameter(name) for name in change]

    def gradient(image: Tensor, mask: Tensor) -> Tensor:
        parts = torch.autograd.grad(task.loss(task.logits(image[None]), mask[None]), weights, create_graph=True)
        return torch.cat([part.flatten() for part in parts])

    images = (0.4 + 0.05 * torch.randn(len(masks), *task.image_shape, device=masks.device)).requires_grad_()
    target = torch.cat([values.flatten() for values in change.values()]).to(images)
    samples = torch.stack([gradient(image, mask).detach() for image, mask in zip(images, masks, strict=True)])
    match = Match(target, [weight.shape for weight in weights], samples, torch.zeros_like(target), own_part=2)
    optimiser = torch.optim.Adam([images], RATE, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, ITERATIONS)
    for _ in range(ITERATIONS):
        optimiser.zero_grad()
        (SMOOTHING * total_variation(images).sum()).backward()
        for number, mask in enumerate(masks):
            row = gradient(images[number], mask)
            _, downhill = match(row.detach()[None])
            row.backward(downhill[0], inputs=[images])
        optimiser.step()
        schedule.step()
        images.data.clamp_(0, 1)
    return images.detach()
