"""The client of `pyfedpriv mpc client`, which trains on its own folder and sends nothing of the result but shares."""

from pathlib import Path

import torch

from ...core.progress import Log
from ...defences.dpsgd import PrivateSgd
from ...federated.workloads import recipe_notes
from ..config import Deployment
from ..position import state_digest
from ..training import build_federation, prepare
from .budget import Budget, BudgetSpentError
from .contributor import Contributor
from .participant import Participant


def take_part(deployment: Deployment, name: str, data: Path, device: torch.device, log: Log) -> tuple[set[int], bool]:
    """Train, and return the rounds that this client gave input to, and whether its budget lasted until the end."""
    Contributor(deployment, name)  # A missing certificate is named before any images are read.
    task, client = prepare(deployment, data, 0, device)
    assert client
    # Its place in the list picks its batches, as in a simulated federation. It trains no other.
    index, fleet, model = deployment.number(name) - 1, deployment.fleet, task.model
    federation = build_federation(deployment, task, [client] * (index + 1), 0)
    for note in recipe_notes(task, client):
        log(f"Warning: {note}")
    dpsgd = next((step for step in federation.defence.steps if isinstance(step, PrivateSgd)), None)
    budget = Budget(deployment, name, dpsgd, len(client), federation.training) if dpsgd else None
    if budget:
        log(budget.summary())

    def train() -> None:
        position = participant.position
        federation.round, federation.seed = position.round, position.origin.seed
        federation.state, federation.guidance = model.state_dict(), participant.guidance or None
        training = federation.decayed() if position.round else fleet.exploration()
        if not budget:
            federation.trained(index, training)
            return
        start = position.start(deployment)
        secret = participant.contributor.secret([client.images, client.labels], repr(start).encode())
        if position.origin.round > deployment.first_round():
            budget.charge_unrecorded(start.training, position.origin.round)
        budget.charge_update(position.round, state_digest(federation.trained(index, training, secret)))

    participant = Participant(deployment, name, model, len(client), log, log)
    try:
        with participant.start():
            participant.explore(train)
            for _ in participant.rounds():
                train()
                model.load_state_dict(participant.mean(model.state_dict()))
    except BudgetSpentError:
        log("One more update would go past the budget. To go on, set a higher epsilon in this client's file.")
        return participant.given - {0}, False
    finally:
        if budget:
            log(budget.summary())
    return participant.given - {0}, True
