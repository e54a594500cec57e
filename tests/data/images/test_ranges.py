"""Images of more than 8 bits."""

import struct

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin

from pyfedpriv import InputError
from pyfedpriv.chips.holdings import read_holding
from pyfedpriv.data.folders import read_labelled
from pyfedpriv.data.images.decoding import image_shape
from pyfedpriv.data.images.files import read_image
from pyfedpriv.sweep.packing import Packed

GREYS = np.random.default_rng(0).uniform(0.1, 0.76, (2, 8, 12)) * [[[1]], [[0.2]]]  # A bright image and a dark one.


def samples(greys, white):
    return np.rint(greys * white).astype(np.uint16)


def tagged(white, *tags, **options):
    def save(path, greys):
        extra = [(code, "H", 1, value, False) for code, value in tags]
        tifffile.imwrite(path, samples(greys, white), extratags=extra, **options)

    return save


def with_sbit(white):
    def save(path, greys):
        (info := PngImagePlugin.PngInfo()).add(b"sBIT", b"\x0c")
        Image.fromarray(samples(greys, white)).save(path, pnginfo=info)

    return save


def bit_packed(bits):
    def save(path, greys):
        data = np.packbits(samples(greys, 2**bits - 1)[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
        tags = {256: 12, 257: 8, 258: bits, 259: 1, 262: 1, 273: 122, 277: 1, 278: 8, 279: len(data)}
        entries = b"".join(struct.pack("<HHII", code, 3, 1, value) for code, value in tags.items())
        path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data)

    return save


def with_own_extremes(path, greys):
    tagged(4095, (280, int(samples(greys, 4095).min())), (281, int(samples(greys, 4095).max())))(path, greys)


def folder_of(tmp_path, suffix, save, images=GREYS):
    for part in ("images", "masks"):
        (tmp_path / part).mkdir(parents=True)
    for index, greys in enumerate(images):
        save(tmp_path / f"images/{index}.{suffix}", greys)
        Image.fromarray(greys > 0.1).save(tmp_path / f"masks/{index}.png")
    return tmp_path


STATED = {
    "MaxSampleValue": ("tif", tagged(4095, (281, 4095))),
    "SMaxSampleValue": ("tif", tagged(16383, (341, 16383), byteorder=">")),
    "both ends": ("tif", lambda path, greys: tagged(1000, (340, 500), (341, 1500))(path, greys + 0.5)),
    "OME": ("ome.tif", tagged(1023, metadata={"SignificantBits": 10})),
    "LZW": ("tif", lambda path, greys: Image.fromarray(samples(greys, 65535)).save(path, compression="tiff_lzw")),
    "LZW floats": ("tif", lambda path, greys: Image.fromarray(np.float32(greys)).save(path, compression="tiff_lzw")),
    **{f"BitsPerSample {bits}": ("tif", bit_packed(bits)) for bits in (10, 12, 14)},
    "sBIT": ("png", with_sbit(4095)),
    "sBIT, scaled up": ("png", with_sbit(65535)),
    "maxval": ("pgm", lambda p, g: p.write_bytes(b"P5 12 8 4095 " + samples(g, 4095).astype(">u2").tobytes())),
    "16 bits": ("png", lambda path, greys: Image.fromarray(samples(greys, 65535)).save(path)),
    "MinIsWhite": ("tif", lambda path, greys: tagged(4095, (281, 4095), photometric="miniswhite")(path, 1 - greys)),
    "MinIsWhite, 16 bits": ("tif", lambda p, g: tagged(65535, photometric="miniswhite", byteorder=">")(p, 1 - g)),
    "RGB": ("tif", lambda p, g: tagged(4095, (281, 4095), photometric="rgb")(p, np.dstack([g] * 3))),
    "planes": ("tif", lambda p, g: tagged(65535, photometric="rgb", planarconfig="separate")(p, np.stack([g] * 3))),
    "doubles": ("tif", tifffile.imwrite),
}


@pytest.mark.parametrize("name", STATED)
def test_what_the_files_say_is_honoured(tmp_path, name):
    found = read_holding(folder_of(tmp_path, *STATED[name])).examples.photographs
    np.testing.assert_allclose(found, GREYS, atol=1e-3)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_one_saturated_image_gives_the_whole_folder_its_range(tmp_path, caplog, bits):
    greys = np.concatenate([GREYS, np.ones((1, 8, 12))])
    found = read_holding(folder_of(tmp_path, "tif", tagged(2**bits - 1), greys)).examples.photographs
    np.testing.assert_allclose(found, greys, atol=2**-bits)
    assert f"{2**bits - 1} is read as white" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("tif", tagged(4095)),
        ("tif", with_own_extremes),
        ("tif", tagged(4095, (281, 255))),
        ("tif", lambda path, greys: tifffile.imwrite(path, greys * 4095)),
        ("tif", lambda path, greys: tifffile.imwrite(path, samples(greys, 4095).astype(np.int32))),
        ("png", lambda path, greys: cv2.imwrite(str(path), np.dstack([samples(greys, 4095)] * 3))),
    ],
)
def test_otherwise_the_range_is_asked_for(tmp_path, suffix, save):
    with pytest.raises(InputError, match=r"pixels\.toml, such as: range = \[0, 4095\]") as refusal:
        read_holding(folder := folder_of(tmp_path / "client", suffix, save))
    (tmp_path / "pixels.toml").write_text(str(refusal.value).partition("such as: ")[2])
    np.testing.assert_allclose(read_holding(folder).examples.photographs, GREYS, atol=1e-3)
    assert Packed.pairs(folder).sources["pixels.toml"] == b"range = [0, 4095]"


def test_the_classes_of_a_labelled_folder_share_one_range(tmp_path):
    for name, grey in (("bright", 1), ("dark", 0.2)):
        (tmp_path / name).mkdir()
        for index in range(5):
            tagged(4095)(tmp_path / name / f"{index}.tif", np.full((8, 8), grey))
    assert set(np.unique(read_labelled(tmp_path, 8).train.images)) == {51, 255}


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_are_turned_as_pillow_turns_others(tmp_path, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(greys := samples(GREYS[0], 255).astype(np.uint8)).save(tmp_path / "plain.png", exif=exif)
    with Image.open(tmp_path / "plain.png") as plain:
        expected = np.asarray(ImageOps.exif_transpose(plain)) / 255
    for name, options in {"a.png": {}, "a.tif": {}, "lzw.tif": {"compression": "tiff_lzw"}}.items():
        Image.fromarray(greys * np.uint16(257)).save(tmp_path / name, exif=exif, **options)
        assert image_shape(tmp_path / name) == expected.shape
        np.testing.assert_allclose(read_image(tmp_path / name), expected, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_file_cut_short_is_named(tmp_path, suffix):
    Image.fromarray(samples(GREYS[0], 65535)).save(path := tmp_path / f"a.{suffix}")
    whole = path.read_bytes()
    for length in range(0, len(whole) - 20, 13):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"a.{suffix} cannot be read"):
            read_image(path)
