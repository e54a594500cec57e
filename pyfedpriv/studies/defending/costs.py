"""What a defence costs: the figure of the model that falls most."""

from typing import Any

from ...defences import NONE

Row = dict[str, Any]


def as_used(row: Row, like: Row) -> Row:
    """The scores of a model as a lab would use it under the defence of `like`. Cover's is trained on at home."""
    at_home = like["defence"] != NONE and like.get("at_home") and row.get("at_home")
    return at_home or row


def _figures(scores: Row) -> dict[str, float]:
    by_label = {f"the Dice of label {label}": dice for label, dice in (scores.get("dice_by_label") or {}).items()}
    return scores.get("metric") or by_label or {"the Dice": scores["dice"]}


def worst_loss(row: Row, control: Row) -> tuple[str, float, float]:
    """The name of that figure, and its values without and with the defence. Both models are treated alike."""
    before, after = _figures(as_used(control, row)), _figures(as_used(row, row))
    if before.keys() != after.keys():  # One of them was stored before labels were scored apart.
        return "the Dice", control["dice"], row["dice"]
    name = max(before, key=lambda name: before[name] - after[name])
    return name, before[name], after[name]
