"""What the page and the terminal say first of an attack's `result.json`, for someone who must act on it."""

from typing import Any


def _present(result: dict[str, Any]) -> list[str]:
    return [name for name, entry in result["classes"].items() if entry["verdict"] == "present"]


def is_ranked(result: dict[str, Any]) -> bool:
    """Whether the order of the classes can be trusted enough to be shown."""
    return bool(_present(result) or result["nearest"])


def subject(result: dict[str, Any]) -> str:
    """Which update was audited, and when."""
    clients, round, files = result["update"]["clients"], result["update"]["round"], result["checkpoints"]
    parts = [f"Client{'s' * (len(clients) > 1)} {', '.join(map(str, clients))}"] * bool(clients)
    parts += [f"round {round}"] * bool(round) + [" to ".join(files)] * bool(files)
    return f"{'; '.join(parts)}. " * bool(parts) + f"Audited on {result['date']}."


def headline(result: dict[str, Any]) -> str:
    if present := _present(result):
        return f"This update gives away what it was trained on: {' and '.join(present)}, or something much like it"
    if result["like_its_cover"]:
        return "No class stands out: this update looks like the public mixture of its cover"
    if result["layer"]:
        return f"This update gives away the layer, {result['layer']}, but the audit could not name the class"
    if result["nearest"] and result["layouts"]:
        return "This update fits no listed class, but it gives away what its layouts are like"
    return "The audit could not tell what this update was trained on"


def about_cover(result: dict[str, Any]) -> str:
    """What several classes in one update mean, where that may be in doubt."""
    if result["like_its_cover"]:
        return (
            "Cover puts every class into the update, so several classes present would be no leak. Here a class is "
            "present only if it stands out from the others."
        )
    if len(_present(result)) > 1:
        return "If the client trained on cover data, several classes present is no leak: declare --defence cover."
    return ""


def meaning(result: dict[str, Any]) -> str:
    if result["like_its_cover"]:
        return f"{about_cover(result)} That none does is no proof of safety, and the microscope still shows."
    if _present(result):
        return (
            "Whoever sees the update, such as the federation's server, can find this out without any of the images. "
            "A class that is not listed can pass for the listed one that it resembles. " + about_cover(result)
        ).strip()
    return (
        "This is no sign of safety. An observer with better examples, or more knowledge of the training, may well "
        "succeed. Treat the update as if it gave the class away."
    )


def layouts_table(result: dict[str, Any]) -> list[list[str]]:
    """A heading, and the figures of the update's layouts above each class's own. It is empty if there are none."""

    def length(layouts: dict[str, Any], name: str) -> str:
        return f"{layouts[name]:.1f} px" + (f" ({layouts[f'{name}_nm']:.0f} nm)" if layouts["nm_per_pixel"] else "")

    if not result["layouts"]:
        return []
    rows = [
        ("this update", result["layouts"]),
        *((name, entry["layouts"]) for name, entry in result["classes"].items()),
    ]
    return [
        ["layouts", "fill", "line width", "pitch"],
        *([name, f"{row['fill']:.0%}", length(row, "line_width"), length(row, "pitch")] for name, row in rows),
    ]
