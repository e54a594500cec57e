"""The lines with which a lab applies a defence to its own training."""

import shlex

from ...defences import DefenceChain, parse_defence
from ...defences.dpsgd import PrivateSgd
from ...settings import Simulation


def lines_to_apply(defence: str | None, priors: str, clients: list[str], simulation: Simulation) -> list[str]:
    """Commands and lines of Python, in the order in which they act, each under a comment that says where it goes."""
    parsed, lines, size = parse_defence(defence), [], simulation.size
    if parsed.cover:
        flags = ["--priors", priors, "--keep", parsed.cover, *(["--size", str(size)] if size else [])]
        if parsed.cover == "imaging":  # The size that was tried, and the same for all, since an update shows it.
            flags += ["--count", str(simulation.images)]
        lines.append("# Once, on each client. Then train on the new folder alone, in every round.")
        lines.append("# At the end, train the model for a few rounds on your real pairs, and never send it.")
        for number, client in enumerate(clients or ["YOUR_PAIRS"]):
            out = f"covered-{number}" if len(clients) > 1 else "covered"
            lines.append(shlex.join(["pyfedpriv", "cover", "--client", client, *flags, "--out", out]))
    for step in (step for step in parsed.steps if isinstance(step, PrivateSgd)):
        lines += [
            "# In Python, before each client's training:",
            "model, optimiser, loader = opacus.PrivacyEngine(secure_mode=True).make_private(",
            f"    module=model, optimizer=optimiser, data_loader=loader, noise_multiplier={step.sigma:g}, "
            f"max_grad_norm={step.clip:g})",
        ]
    late = DefenceChain(step for step in parsed.steps if step.stage in (1, 2))
    if late.user_defined:
        names = ", then ".join(step.described() for step in late.steps)
        lines.append(f"# In each round: {names}. pyfedpriv.apply_defence runs what acts on a finished update.")
    elif late:
        lines += [
            "# In Python, after each client's training. Send this in place of the new weights.",
            f'sent = pyfedpriv.apply_defence("{late}", model, before, after)',
        ]
    if parsed.secure:
        lines += ["# Average on three servers with separate owners. This lists their roles:", "pyfedpriv mpc --help"]
    return lines
