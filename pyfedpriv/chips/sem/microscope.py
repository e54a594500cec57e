"""SEM images with the traits of a real microscope. `plain.py` has the paper's plainer model.

With s the etched shapes, g the beam's blur and z white noise, an image is

    ground + g(contrast s + edges rim(s) + detector . gradient(s) + beneath s') + shading + scan lines + noise z

where s' is another layer, which the shapes dim by half. Greys are in 0..1, and lengths in pixels.
"""

from dataclasses import asdict, dataclass

import cv2
import numpy as np

from .plain import LEVELS

# From which a microscope that is not known is drawn. Those marked True are ratios to the contrast.
_USUAL = {
    "ground": (0.1, 0.4, False),
    "contrast": (0.15, 0.45, False),
    "blur": (0.2, 1.0, False),
    "edges": (0.0, 1.0, True),
    "detector_x": (-0.8, 0.8, True),
    "detector_y": (-0.8, 0.8, True),
    "beneath": (0.0, 0.45, True),
    "shading": (0.0, 0.15, True),
    "scan_lines": (0.0, 0.1, True),
    "noise": (0.06, 0.4, True),
    "off_grid": (0.0, 1.0, False),
    "rounding": (0.0, 0.15, False),
    "roughness": (0.0, 0.2, False),
    "etch": (-0.15, 0.15, False),
}
_OUTLINE = 0.6  # How far roughness and etching reach from an edge.
_RIM = 1.0  # The depth from which electrons escape through an edge.
_OUTLINES = ("off_grid", "rounding", "roughness", "etch")
_BLURS = (0.0, 0.4, 0.55, 0.7, 0.9, 1.2, 1.6, 2.2, 3.0)  # Tried in a fit.
_RIM_PULL = 1e-3  # For each pixel. Layouts with solid shapes tell about ten times as much.
_SPREAD = 0.2  # How far a fitted microscope's traits vary from one client to the next.


def blurred(pictures: np.ndarray, width: float) -> np.ndarray:
    return np.stack([cv2.GaussianBlur(picture, (0, 0), width) for picture in pictures]) if width else pictures


def smooth_noise(shape: tuple[int, ...], width: float, generator: np.random.Generator) -> np.ndarray:
    """Smooth noise of deviation 1."""
    coarse = generator.standard_normal((shape[0], *(int(side / width) + 2 for side in shape[1:])), np.float32)
    return np.stack([cv2.resize(field, shape[:0:-1], interpolation=cv2.INTER_CUBIC) for field in coarse]) / 0.87


def _signals(shapes: np.ndarray) -> list[np.ndarray]:
    """What the material, its rims and its slopes along x and y send to the detector."""
    solid = shapes.clip(0, 1)
    rim = 2 * solid * (1 - blurred(solid, _RIM))
    return [shapes, rim, *np.gradient(solid, axis=(2, 1))]


def off_the_grid(cover: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A mask rounds every edge to a whole pixel. This moves each edge back by up to half of one."""
    for axis in (cover.ndim - 2, cover.ndim - 1):
        steps = np.diff(cover, axis=axis)
        shifts = generator.uniform(-0.5, 0.5, [side if at in (0, axis) else 1 for at, side in enumerate(steps.shape)])
        before = np.insert(steps * shifts.clip(0, 1), steps.shape[axis], 0, axis)
        after = np.insert(steps * shifts.clip(-1, 0), 0, 0, axis)
        cover = (cover + before + after).astype(np.float32)
    return cover


def _materials(masks: np.ndarray) -> np.ndarray:
    return np.array(LEVELS, np.float32)[masks.view(np.int8).clip(0)]


@dataclass(frozen=True)
class Microscope:
    """One microscope and its settings. Called with masks and a generator, it is a `Renderer`."""

    ground: float
    contrast: float
    blur: float
    edges: float  # How much brighter the rims of shapes are.
    detector_x: float  # A detector off the axis lights the edges that face it.
    detector_y: float
    beneath: float  # How brightly the next layer shows through.
    shading: float
    scan_lines: float
    noise: float
    off_grid: float  # How far edges lie between the pixels that a mask rounds them to.
    rounding: float  # Of corners.
    roughness: float  # Of the outlines.
    etch: float  # Above 0, shapes come out thinner than they were drawn.

    @classmethod
    def random(cls, generator: np.random.Generator) -> "Microscope":
        """Any usual microscope that shows bright shapes on a dark ground."""
        drawn = {name: generator.uniform(low, high) for name, (low, high, _) in _USUAL.items()}
        return cls(**{name: drawn[name] * (drawn["contrast"] if _USUAL[name][2] else 1) for name in drawn})

    def varied(self, generator: np.random.Generator) -> "Microscope":
        """This one on another day. Images do not show how the outlines were etched, so that is drawn afresh."""
        varied = {name: value * generator.lognormal(0, _SPREAD) for name, value in asdict(self).items()}
        other, ground = self.random(generator), self.ground + generator.normal(0, _SPREAD * abs(self.contrast))
        return Microscope(**varied | {"ground": ground} | {name: getattr(other, name) for name in _OUTLINES})

    def __call__(
        self, masks: np.ndarray, generator: np.random.Generator, below: np.ndarray | None = None
    ) -> np.ndarray:
        """Images of some masks. `below` are masks of the layer that shows through, or else the same ones shuffled."""
        shape, materials = masks.shape, _materials(masks)
        solid = (masks > 0).astype(np.float32)
        cover = solid + self.off_grid * (off_the_grid(solid, generator) - solid)
        rounded = cover + self.rounding * (blurred(cover, _RIM) - cover)
        outline = 1 - np.abs(2 * blurred(cover, _OUTLINE) - 1)
        etched = np.clip(rounded + outline * (self.roughness * smooth_noise(shape, 1.5, generator) - self.etch), 0, 1)
        shapes = etched * np.where(solid > 0, materials, 1)
        weights = (self.contrast, self.edges, self.detector_x, self.detector_y)
        signal = sum(weight * signal for weight, signal in zip(weights, _signals(shapes), strict=True))
        other = generator.permutation(solid) if below is None else (below > 0).astype(np.float32)
        image = self.ground + blurred(signal + self.beneath * blurred(other, _RIM) * (1 - etched / 2), self.blur)
        image += self.shading * smooth_noise(shape, 32, generator)
        image += self.scan_lines * generator.standard_normal((*shape[:2], 1), np.float32)
        # Shot noise grows with the root of the brightness.
        deviation = self.noise * np.sqrt(0.5 + 0.5 * image.clip(0) / max(float(image.mean()), 1e-3))
        image += deviation * generator.standard_normal(shape, np.float32)
        return (np.rint(image.clip(0, 1) * 255) / 255).astype(np.float32)

    @classmethod
    def fitted(cls, images: np.ndarray, masks: np.ndarray, rims: float | None = None) -> "Microscope":
        """The microscope that comes nearest to some real pairs, by least squares and the spectrum of what is left.

        Thin lines are all rim, and do not show how bright a solid shape is. `rims`, over the contrast, then decides.
        """
        signals, fits, known = _signals(_materials(masks)), [], masks >= 0
        for blur in _BLURS:
            terms = np.stack([np.ones(images.size), *(blurred(signal, blur).ravel() for signal in signals)], 1)
            rows, greys = terms[known.ravel()], images[known]
            if rims is not None:
                pull = np.sqrt(_RIM_PULL * len(rows)) * np.array([0, -rims, 1, 0, 0])
                rows, greys = np.vstack([rows, pull]), np.append(greys, 0)
            weights = np.linalg.lstsq(rows.T @ rows, rows.T @ greys, 1e-12)[0]
            # Ignored pixels leave nothing over, and the others make up for them.
            rest = (images - (terms @ weights).reshape(images.shape)) * known / np.sqrt(known.mean())
            fits.append((rest, blur, weights.tolist()))
        rest, blur, (ground, contrast, edges, x, y) = min(fits, key=lambda fit: fit[0].var())
        rest, width = rest.astype(np.float32), images.shape[2]
        # White noise alone shows in a mixed difference. Scan lines add to that between the means of rows.
        noise = np.diff(np.diff(rest, axis=1), axis=2).var() / 4
        lines = max(0, np.diff(rest.mean(2), 2, axis=1).var() / 6 - noise / width)
        shading = blurred(rest, 8).var()
        share = float((masks > 0).mean())
        beneath = np.sqrt(max(0, rest.var() - noise - lines - shading) / max(share * (1 - share) ** 2, 0.02))
        beneath = float(min(beneath, abs(contrast) / 2))
        unevenness = dict(
            zip(("shading", "scan_lines", "noise"), np.sqrt([shading, lines, noise]).tolist(), strict=True)
        )
        ground, contrast = ground - beneath * share, contrast + beneath * share / 2
        return cls(ground, contrast, blur, edges, x, y, beneath, **unevenness, **dict.fromkeys(_OUTLINES, 0.0))
