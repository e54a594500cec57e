"""Folders of masks as data sets and tools save them."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from pyfedpriv import InputError, read_priors
from pyfedpriv.chips.holdings import labelled_alike, read_holding
from pyfedpriv.chips.masks import read_masks, write_masks
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.data.images.mask_files import mask_bytes

BLACK, BLUE, RED, GREEN, WHITE = (0, 0, 0), (0, 0, 255), (255, 0, 0), (0, 255, 0), (255, 255, 255)
VOC = np.zeros((256, 3), np.uint8)
VOC[[1, 2, 3, 255]] = (128, 0, 0), (0, 128, 0), (128, 128, 0), (224, 224, 192)
PHOTO = np.random.default_rng(0).normal(110, 30, (64, 64)).clip(0, 255).astype(np.uint8)


def discs(*labels):
    result = np.zeros((64, 64), np.uint8)
    for label in labels:
        cv2.circle(result, [(17, 17), (46, 20), (30, 46)][label - 1], 12, label, -1)
    return result


MAPS = np.stack([discs(1, 2, 3), discs(3), discs(1), discs(2, 3), discs()])  # Most files lack a label.
TWO = np.stack([discs(1), discs(2), discs()])  # No file has both.
BINARY = MAPS > 0
OUTLINED = np.where([cv2.dilate(each, np.ones((3, 3))) > each for each in MAPS], 255, MAPS).astype(np.uint8)
OUTLINED[-1, :9] = 255  # Alone, this file would be a mask of black and white.


def shown(colours, maps=MAPS):
    return np.array(colours, np.uint8)[maps]


def paletted(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.array(palette, np.uint8).tobytes())
    return image


def save(folder, pictures, suffix="png"):
    folder.mkdir(exist_ok=True)
    for index, picture in enumerate(pictures):
        path = folder / f"{index}.{suffix}"
        if isinstance(picture, Image.Image):
            picture.save(path)
        elif suffix == "tif":
            tifffile.imwrite(path, picture, photometric="rgb" if picture.ndim == 3 else "minisblack")
        else:
            Image.fromarray(picture).save(path)
    return folder


def blurred(pictures, width=0.8):
    return [cv2.GaussianBlur(picture, (0, 0), width) for picture in pictures]


def through_jpeg(pictures):
    return [cv2.imdecode(cv2.imencode(".jpg", each, [cv2.IMWRITE_JPEG_QUALITY, 80])[1], -1) for each in pictures]


def painted(opacity, maps=TWO):
    grey, colours = PHOTO[..., None], shown([BLACK, BLUE, RED], maps)
    return np.where(maps[..., None], np.rint(grey * (1 - opacity) + colours * opacity), grey).astype(np.uint8)


IGNORING = {
    "VOC": ([paletted(each, VOC) for each in OUTLINED], "png"),
    "grey palette": ([paletted(each, [BLACK, *[WHITE] * 254, (99, 99, 99)]) for each in OUTLINED], "png"),
    "grey": (OUTLINED, "png"),
    "grey as RGB": (OUTLINED[..., None].repeat(3, 3), "bmp"),
    "red channel": (OUTLINED[..., None] * np.uint8([1, 0, 0]), "png"),
    "VOC as RGB": (VOC[OUTLINED], "png"),
    "65535": (OUTLINED.view(np.int8).astype(np.uint16), "png"),
    "-1": (OUTLINED.view(np.int8).astype(np.int64), "tif"),
}


@pytest.mark.parametrize("name", IGNORING)
def test_255_beside_small_labels_is_ignored(tmp_path, caplog, name):
    masks = read_masks(save(tmp_path / "a", *IGNORING[name]))
    assert np.array_equal(masks.pixels, OUTLINED.view(np.int8))
    assert "ignore" in caplog.text
    write_masks(masks, tmp_path / "again")
    assert np.array_equal(read_masks(tmp_path / "again").pixels, masks.pixels)
    assert set(np.unique(masks.resized(40).pixels)) == {-1, 0, 1, 2, 3}


def test_a_gif_that_dropped_its_unused_colours_keeps_its_outline(tmp_path):
    assert np.array_equal(
        read_masks(save(tmp_path, [paletted(OUTLINED[0], VOC)], "gif")).pixels, OUTLINED[:1].view(np.int8)
    )


@pytest.mark.parametrize("void", [WHITE, (255, 0, 255), (99, 99, 99)])
@pytest.mark.parametrize("labels", [[BLACK, BLUE, RED, GREEN], [BLACK, *([grey] * 3 for grey in (120, 60, 200))]])
def test_a_gif_s_void_of_any_other_colour_is_no_new_label(tmp_path, labels, void):
    save(tmp_path, [paletted(each, [*labels, *[BLACK] * 251, void]) for each in OUTLINED], "gif")
    with pytest.raises(InputError, match="may be a label or the void") as refusal:
        read_masks(tmp_path)
    advice = str(refusal.value).partition("such as: ")[2].partition(";")[0]
    (tmp_path / "pixels.toml").write_text(advice.replace(" and ", "\n"))
    assert np.array_equal(np.sign(read_masks(tmp_path).pixels), np.sign(OUTLINED.view(np.int8)))


def test_a_gif_s_black_void_is_refused_and_one_that_kept_its_index_is_read(tmp_path):
    picture = paletted(OUTLINED[0], [BLACK, BLUE, RED, GREEN, *[BLACK] * 252])
    with pytest.raises(InputError, match="may be a label or the void"):
        read_masks(save(tmp_path, [picture], "gif"))
    picture.save(tmp_path / "0.gif", optimize=False)
    assert np.array_equal(read_masks(tmp_path).pixels, OUTLINED[:1].view(np.int8))


@pytest.mark.parametrize("kind", ["8 bits", "16 bits", "png", "bmp"])
def test_imagej_s_masks_under_an_inverting_table_are_read_as_drawn(tmp_path, caplog, kind):
    for index, mask in enumerate(BINARY):
        if kind in ("png", "bmp"):
            table = [[255 - grey] * 3 for grey in range(256)]
            paletted(mask * np.uint8(255), table).save(tmp_path / f"{index}.{kind}")
        else:
            samples, imagej = mask * (np.uint8(255) if kind == "8 bits" else np.uint16(65535)), "ImageJ=1.54f\n"
            path = tmp_path / f"{index}.tif"
            tifffile.imwrite(path, samples, photometric="miniswhite", description=imagej, metadata=None)
    assert np.array_equal(read_masks(tmp_path).pixels, BINARY) and not caplog.text
    (tmp_path / "pixels.toml").write_text("labels = [[255, 65535], 0]")  # It lists what a viewer shows.
    assert np.array_equal(read_masks(tmp_path).pixels, BINARY)


def test_labelme_s_export_is_one_pair(tmp_path):
    for name, picture in {"img": PHOTO, "label_viz": painted(0.5)[0]}.items():
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    paletted(TWO[0], VOC).save(tmp_path / "label.png")
    (tmp_path / "label_names.txt").write_text("_background_\nmetal\n")
    pairs = read_holding(tmp_path).examples
    assert np.array_equal(pairs.pixels, TWO[:1]) and np.allclose(pairs.photographs * 255, PHOTO)


@pytest.mark.parametrize("stray", [PHOTO, painted(0.5)[0]])
def test_a_photograph_among_masks_is_no_mask(tmp_path, stray):
    with pytest.raises(InputError, match=r"5\.png looks like a photograph"):
        read_masks(save(tmp_path, [*BINARY * np.uint8(255), stray]))


def test_fine_lines_that_were_blurred_are_no_photograph(tmp_path):
    pictures = blurred(synthetic_priors(6, 24)["metal"].pixels * np.uint8(255), 0.7)
    assert np.array_equal(read_masks(save(tmp_path, pictures)).pixels, np.array(pictures) > 127)


def test_one_label_with_an_outline_is_no_larger_for_it(tmp_path):
    found = read_masks(save(tmp_path, [paletted(OUTLINED[2], VOC)])).pixels[0]
    assert np.array_equal(found > 0, discs(1) > 0) and np.array_equal(found < 0, OUTLINED[2] == 255)


FINE = np.random.default_rng(0).integers(6, size=(2, 64, 64))
SIX = np.stack([FINE[0, :8, :8].repeat(8, 0).repeat(8, 1), discs(1)])
COLOURS = shown([BLACK, BLUE, RED, GREEN])
EXACT = {
    "0, 127, 255": (shown([0, 127, 255], TWO), "png", TWO),
    "0, 85, 170, 255": (shown([0, 85, 170, 255]), "gif", MAPS),
    "greys with no areas": (shown([0, 127, 255], FINE % 3), "png", FINE % 3),
    "six greys with no areas": (shown(range(0, 256, 51), FINE), "png", FINE),
    "16-bit greys": (MAPS * np.uint16(20000), "png", MAPS),
    "floats": (TWO / 2, "tif", TWO),
    "numbers past 31": (shown([0, 7, 32, 33]), "png", MAPS),
    "six greys": (shown([0, 1, 7, 26, 32, 33], SIX), "png", SIX),
    "colours": (COLOURS, "tif", MAPS),
    "16-bit colours": (COLOURS * np.uint16(257), "tif", MAPS),
    "16-bit small labels as RGB": (MAPS[..., None].repeat(3, 3).astype(np.uint16), "tif", MAPS),
    "colours, none black": (shown([(68, 1, 84), (49, 104, 142), (53, 183, 121), (253, 231, 37)]), "tif", MAPS),
    "colours on white": (shown([WHITE, BLUE, RED, GREEN]), "png", MAPS),
    "colours on nothing": (shown([(9, 9, 9, 0), (*BLUE, 255), (*RED, 255), (*GREEN, 255)]), "png", MAPS),
    "one colour a file": (shown([BLACK, BLUE, RED], TWO), "gif", TWO),
    "a palette for each file": ([Image.fromarray(each).quantize() for each in COLOURS], "png", MAPS),
    "a palette without black": ([paletted(each, [GREEN, RED, BLUE, (9, 99, 99)]) for each in MAPS], "png", MAPS),
    "painted": (painted(1), "png", TWO),
    "painted thinly": (painted(0.3), "png", TWO),
    "0 and 255": (BINARY * np.uint8(255), "gif", BINARY),
    "0 and 128": (BINARY * np.uint8(128), "png", BINARY),
    "0 and 1 as a GIF": (BINARY.view(np.uint8), "gif", BINARY),
    "purple and yellow": (shown([(68, 1, 84), (253, 231, 37)], BINARY * 1), "png", BINARY),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_value_has_one_label_throughout_a_folder(tmp_path, name):
    pictures, suffix, expected = EXACT[name]
    found = read_masks(save(tmp_path, pictures, suffix)).pixels
    assert np.array_equal(found, expected)
    assert (found.dtype == bool) == (np.max(expected) == 1)


WHITES = BINARY * np.uint8(255)
LINES = np.stack([cv2.line(np.zeros((64, 64), np.uint8), (3, y), (60, 50), 255, 1, cv2.LINE_AA) for y in (3, 20)])
SOFT = {
    "antialiased": (blurred(WHITES), "png", BINARY),
    "blurred widely": (blurred(WHITES, 2), "png", BINARY),
    "probabilities": (blurred(BINARY.astype(np.float32)), "tif", BINARY),
    "shrunk": ([cv2.blur(each, (2, 2)) for each in WHITES], "png", [cv2.blur(each, (2, 2)) > 127 for each in WHITES]),
    "thin lines": (LINES, "png", LINES.max() / 2 < LINES),
    "beside 0 and 1": ([*blurred(WHITES[:2]), *BINARY[2:].view(np.uint8)], "png", BINARY),
    "JPEG": (WHITES, "jpg", BINARY),
    "once a JPEG": (through_jpeg(WHITES), "png", BINARY),
    "antialiased red": (blurred(shown([BLACK, RED], BINARY * 1)), "png", BINARY),
    "antialiased colours": (blurred(COLOURS), "png", MAPS),
    "antialiased greys": (blurred(shown([0, 127, 255], TWO)), "png", TWO),
    "greys as JPEG": (shown([0, 85, 170, 255]), "jpg", MAPS),
    "colours as JPEG": (COLOURS, "jpg", MAPS),
    "painted as JPEG": (painted(1), "jpg", TWO),
}


@pytest.mark.parametrize("name", SOFT)
def test_soft_edges_make_up_no_label(tmp_path, name):
    pictures, suffix, expected = SOFT[name]
    found = read_masks(save(tmp_path, pictures, suffix)).pixels
    assert [set(np.unique(each)) for each in found] == [set(np.unique(each)) for each in expected]
    assert (found != expected).sum() < 0.04 * np.count_nonzero(expected)


SPECKED = np.where(np.eye(64, dtype=bool) & (np.arange(64) < 2), np.uint8(1), WHITES)
SEAMED = np.where(OUTLINED[:4] == 255, np.uint8(128), WHITES[:4])
CELLS = np.kron(np.arange(64).reshape(1, 8, 8), np.ones((8, 8))).astype(np.uint16)


@pytest.mark.parametrize(
    ("pictures", "saying", "hints", "expected"),
    [
        (SPECKED, "may or may not mean ignore", "labels = [[0, 1], 255]", BINARY),
        (SEAMED, "a label or a blur", "labels = [0, 128, 255]", SEAMED // 127),
        (SEAMED, "a label or a blur", "labels = [0, 255]", SEAMED > 0),
        (SEAMED, "a label or a blur", "labels = [0, 255]\nignore = [128]", (SEAMED == 255) * 1 - (SEAMED == 128)),
        (CELLS, "past the limit of 31", "labels = [0]\nother = 1", CELLS > 0),
        (shown([0, 1, 100, 255]), "some may mean ignore", "labels = [0, 1, 100, 255]", MAPS),
        (PHOTO[None], "look like photographs", "labels = [0, 255]", PHOTO[None] > 127),
        (
            np.where(TWO[..., None], shown([BLACK, BLUE, RED], TWO), np.dstack([PHOTO, PHOTO.T, PHOTO[::-1]])),
            "look like photographs",
            'labels = [0, "#FF0000", "#0000ff"]\nother = 0',
            -TWO.astype(int) % 3,
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_a_way_out(tmp_path, pictures, saying, hints, expected):
    with pytest.raises(InputError, match=rf"{saying}.*pixels\.toml"):
        read_masks(folder := save(tmp_path / "a", pictures))
    (tmp_path / "pixels.toml").write_text(hints)
    assert np.array_equal(read_masks(folder).pixels, expected)


def test_small_labels_do_not_survive_jpeg(tmp_path):
    with pytest.raises(InputError, match="small labels as JPEG"):
        read_masks(save(tmp_path, MAPS, "jpg"))


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("labels = [0, 127]", "hold 255, which .* does not list"),
        ("label = [0]", "Did you mean labels"),
        ("labels = [0, 'red']", "no pixel value"),
        ("labels = [0, 255]\nignore = 255", "255 is listed twice"),
        ("ignore = [255]", "labels must list"),
        ("labels = [0]\nother = 99", "other is 99"),
        ("range = 4095", "range is 4095"),
        ("range = [0, nan]", "range is"),
        ("labels = [0", "not valid TOML"),
    ],
)
def test_mistakes_in_the_hints(tmp_path, text, saying):
    (tmp_path / "pixels.toml").write_text(text)
    with pytest.raises(InputError, match=saying):
        read_masks(save(tmp_path, shown([0, 127, 255], TWO)))


def test_tiffs_whose_zero_is_white(tmp_path, caplog):
    for name, stored, expected in (
        ("8 bits", ~WHITES[0], BINARY[0]),
        ("16 bits", ~BINARY[0] * np.uint16(65535), BINARY[0]),
        ("labels", MAPS[0], MAPS[0]),
        ("1 bit", ~BINARY[0], BINARY[0]),
    ):
        (tmp_path / name).mkdir()
        tifffile.imwrite(tmp_path / name / "a.tif", stored, photometric="miniswhite")
        assert np.array_equal(read_masks(tmp_path / name).pixels[0], expected)
    assert caplog.text.count("store white as 0") == 2
    (tmp_path / "1 bit/pixels.toml").write_text("labels = [255, 0]")
    assert np.array_equal(read_masks(tmp_path / "1 bit").pixels[0], ~BINARY[0])


def test_folders_that_share_a_colour_number_it_alike(tmp_path):
    save(tmp_path / "all", COLOURS[:1]), save(tmp_path / "green", COLOURS[1:2]), save(tmp_path / "white", WHITES[:1])
    save(tmp_path / "yellow", shown([BLACK, (255, 255, 0)], MAPS[2:3]))
    priors = read_priors(tmp_path)
    assert [own.pixels[0].tolist() for own in priors.values()] == np.stack([*MAPS[:2], BINARY[0], MAPS[2]]).tolist()
    assert np.array_equal(labelled_alike([read_holding(tmp_path / "green")], priors)[0][0].examples.pixels[0], MAPS[1])


def test_a_plain_mask_beside_our_label_maps_keeps_its_foreground(tmp_path):
    for name, mask in {"a": BINARY[1], "b": MAPS[0]}.items():
        (tmp_path / f"{name}.png").write_bytes(mask_bytes(mask))
    assert np.array_equal(read_masks(tmp_path).pixels, [BINARY[1], MAPS[0]])
