"""Pixel values. A grey is its own number, and a colour is one number too, so that both can be counted and compared."""

from collections.abc import Iterable, Sequence

import numpy as np

IGNORED = -1  # The label of a pixel that nobody labelled. Files mostly have 255 there.
COLOUR = 2**40  # Added to a colour's 0xRRGGBB, which puts it above every grey.
_PLACES = np.array([65536, 256, 1])
_BRIGHTNESS = np.array([0.299, 0.587, 0.114])


def packed(rgb: np.ndarray) -> np.ndarray:
    """The values of a picture with 8 bits of red, green and blue in its last axis."""
    grey = (rgb[..., 0] == rgb[..., 1]) & (rgb[..., 0] == rgb[..., 2])
    return rgb[..., 0] if grey.all() else np.where(grey, rgb[..., 0], rgb @ _PLACES + float(COLOUR))


def colour_value(red: int, green: int, blue: int) -> float:
    return float(packed(np.array([red, green, blue])))


def unpacked(values: np.ndarray | Sequence[float]) -> np.ndarray:
    """Red, green and blue, in a new last axis."""
    column = np.asarray(values, float)[..., None]
    return np.where(column >= COLOUR, column.astype(np.int64) // _PLACES % 256, column).astype(np.float32)


def brightness(values: np.ndarray | Sequence[float]) -> np.ndarray:
    return unpacked(values) @ _BRIGHTNESS


def in_order(values: Iterable[float]) -> tuple[float, ...]:
    """The background, and then the others from dark to bright.

    The background is black; failing that the only grey among colours, such as white; failing that the darkest.
    """
    ordered = sorted(set(values), key=lambda value: (float(brightness([value])[0]), value))
    greys = [value for value in ordered if value < COLOUR]
    ground = greys[0] if len(greys) == 1 else ordered[0]
    return (ground, *(value for value in ordered if value != ground))


def value_text(value: float) -> str:
    """As `pixels.toml` spells it."""
    return f'"#{int(value) - COLOUR:06x}"' if value >= COLOUR else f"{value:.7g}"


def values_text(values: Iterable[float]) -> str:
    return f"[{', '.join(map(value_text, values))}]"
