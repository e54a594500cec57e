"""The third question to a defence: can an observer tell which images a client held?"""

from itertools import cycle, islice

import numpy as np
import torch
from scipy.stats import rankdata

from ...audit.examples import Examples
from ...audit.records import records
from ...core.auc import auc_of
from ...core.seeds import stream
from ...core.update import Update, rounded_like
from ...federated.local import Client
from ...federated.loop import Federation, plain_mean
from ...federated.simulation import fresh_client
from ...settings import Trial
from .budget import Allowance
from .roles import Roles

_FEWEST = 10  # Candidates, of which a client holds half.
_CLEAR_LEAK = 0.7
_UNTIL = 0.85  # Of the defence's allowance.


def image_auc(
    federation: Federation, roles: Roles, settings: Trial, device: torch.device, allowance: Allowance
) -> dict[str, float] | None:
    """The AUC of `records` over candidates, of which fresh clients hold a random half. None if they have too few.

    It scores about as many candidates as there are trials. Under secure aggregation the observer is a client, and sees
    the mean of the others.
    """
    simulation, generator = settings.simulation, stream(federation.seed, "image trials")
    doubled, defence = simulation.updated({"images": 2 * simulation.images}), federation.training.defence
    company = len(roles.training) - 2 if federation.defence.secure else 0
    members, scores, auc = list[bool](), list[float](), None

    def sent(clients: list[Client]) -> Update:
        federation.clients = [client.prepared(federation.defence, roles.priors, generator) for client in clients]
        federation.round += 1
        states = [federation.train(index, federation.training) for index in range(len(clients))]
        mean = rounded_like(plain_mean(states, list(map(len, federation.clients))), federation.state)
        return Update(federation.state, mean, federation.round, tuple(range(len(clients))), defence)

    for index in cycle(
        at for at, holding in enumerate(roles.training) if min(len(holding.examples), doubled.images) >= _FEWEST
    ):
        pool = fresh_client(roles.training[index], doubled, generator, device)
        held = generator.permutation(len(pool)) < len(pool) // 2
        chosen = torch.from_numpy(held.nonzero()[0])
        others = islice(cycle(roles.training), index + 1, index + 1 + company)
        member = Client(pool.images[chosen], pool.labels[chosen])
        update = sent([member, *(fresh_client(holding, simulation, generator, device) for holding in others)])
        images, masks = pool.images.numpy(force=True), pool.labels[:, 0].numpy(force=True).astype(np.int8)
        candidates = Examples(list(map(str, range(len(pool)))), [()] * len(pool), [None] * len(pool), images, masks)
        size = max(len(federation.clients[0]), 2)
        result = records(federation.task, update, candidates, client_size=size, seed=federation.seed, device=device)
        members, scores = [*members, *held], [*scores, *rankdata(result.scores) / len(pool)]
        auc = auc_of(np.array(members), np.array(scores))
        if len(members) >= settings.trials or auc.low > _CLEAR_LEAK or allowance.left(_UNTIL) < 0:
            break
    return auc and auc._asdict() | {"candidates": len(members)}
