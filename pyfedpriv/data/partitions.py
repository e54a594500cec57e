"""Dealing labelled samples out to skewed clients."""

import numpy as np

from ..core.errors import InputError


def check_partition(samples: int, clients: int) -> None:
    if clients > samples:
        raise InputError(f"clients is {clients:,}, but there are only {samples:,} images to train on. Lower it.")


def dirichlet_partition(
    labels: np.ndarray, clients: int, alpha: float, generator: np.random.Generator
) -> list[np.ndarray]:
    """Deal every sample to one client. Sizes differ by at most one, so no client is empty.

    Each client draws its mix of classes from Dirichlet(alpha). When a class runs out, the client fills up from the
    others in the same proportions, which are drawn again if they gave those no weight.
    """
    check_partition(len(labels), clients)
    stock = [generator.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    left, parts = np.array([len(samples) for samples in stock]), []
    for client in range(clients):
        size = (len(labels) + client) // clients
        mix, counts = np.zeros(len(stock)), np.zeros(len(stock), int)
        while counts.sum() < size:
            available = counts < left
            mix *= available
            if mix.sum() < 1e-200:
                mix[available] = generator.dirichlet(np.full(available.sum(), alpha))
            counts = np.minimum(counts + generator.multinomial(size - counts.sum(), mix / mix.sum()), left)
        left -= counts
        parts.append(
            np.concatenate([supply[n : n + count] for supply, n, count in zip(stock, left, counts, strict=True)])
        )
    return parts


def authors_partition(
    labels: np.ndarray, clients: int, alpha: float, generator: np.random.Generator
) -> list[np.ndarray]:
    """The split of FedLEx's public code. Clients differ in size, and at a low alpha half the samples go unused.

    Each client draws its mix of classes from Dirichlet(alpha), and asks for an equal share of all samples. While a
    class cannot cover its part, the client draws again without that class, and asks for a random share of each part.
    One that is left with nothing gets a single sample.
    """
    check_partition(len(labels), clients)
    stock = [generator.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    left, parts = np.array([len(supply) for supply in stock]), []
    for _ in range(clients):
        available, share = left > 0, np.ones(len(stock))
        while True:
            mix = np.zeros(len(stock))
            mix[available] = generator.dirichlet(np.full(available.sum(), alpha))
            counts = (mix * share * (len(labels) // clients)).astype(int)
            if (counts <= left).all():
                break
            available &= counts <= left
            share = generator.random(len(stock))
        counts[left.argmax()] += not counts.any()
        left -= counts
        parts.append(
            np.concatenate([supply[n : n + count] for supply, n, count in zip(stock, left, counts, strict=True)])
        )
    return parts


def thinned(parts: list[np.ndarray], share: float, generator: np.random.Generator) -> list[np.ndarray]:
    """That share of each client's samples, drawn at random, and at least one."""
    return [generator.permutation(part)[: max(1, round(share * len(part)))] for part in parts]


def check_few_classes(classes: int, classes_per_client: int | None) -> None:
    if (classes_per_client or 0) > classes:
        raise InputError(
            f"classes_per_client is {classes_per_client}, but the data has only {classes} classes. Lower it."
        )


def few_classes(
    labels: np.ndarray,
    clients: int,
    classes_per_client: int | None,
    samples: int,
    alpha: float,
    generator: np.random.Generator,
) -> list[np.ndarray]:
    """Clients with so many classes (or 1 to 4) in Dirichlet proportions. They may share samples, and repeat them."""
    stock = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    check_few_classes(len(stock), classes_per_client)
    parts = []
    for _ in range(clients):
        held = generator.permutation(len(stock))[: classes_per_client or generator.integers(1, 5)][:samples]
        counts = 1 + generator.multinomial(samples - len(held), generator.dirichlet(np.full(len(held), alpha)))
        drawn = [np.resize(generator.permutation(stock[label]), n) for label, n in zip(held, counts, strict=True)]
        parts.append(np.concatenate(drawn))
    return parts
