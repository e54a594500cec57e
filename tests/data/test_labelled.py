import os
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pyfedpriv import InputError
from pyfedpriv.data.folders import read_labelled
from pyfedpriv.data.partitions import dirichlet_partition, few_classes

LABELS = (0, 2, 14)
TABLE = "Filename;Width;ClassId\n" + "".join(f"{i:05}.ppm;9;{label}\n" for i, label in enumerate(LABELS))
KAGGLE = "Width,ClassId,Path\n" + "".join(f"9,{label},Test/{i:05}.png\n" for i, label in enumerate(LABELS))
LAYOUTS = {
    "classes": ("train/{c}/{t:05}_{f:05}.png", "test/{c}/a.JPEG", None),
    "gtsrb": (
        "GTSRB/Final_Training/Images/{c:05}/{t:05}_{f:05}.ppm",
        "GTSRB/Final_Test/Images/{i:05}.ppm",
        ("GT-final_test.csv", TABLE),
    ),
    "torchvision": (
        "gtsrb/GTSRB/Training/{c:05}/{t:05}_{f:05}.ppm",
        "gtsrb/GTSRB/Final_Test/Images/{i:05}.ppm",
        ("gtsrb/GT-final_test.csv", "\ufeff" + TABLE.replace("\n", "\r\n") + ";;\r\n"),
    ),
    "spreadsheet": (
        "Training/{c:05}/{t:05}_{f:05}.ppm",
        "Test/{i:05}.ppm",
        ("Test.csv", "Labels\n \n" + TABLE.replace(";", "\t").replace("ClassId", "class ID").replace("14", "14.0")),
    ),
    "kaggle": ("Train/{c}/{c:05}_{t:05}_{f:05}.png", "Test/{i:05}.png", ("Test.csv", KAGGLE)),
    "btsc": ("Training/{c:05}/{t:05}_{f:05}.ppm", "Testing/{c:05}/00001_00000.ppm", None),
}


def lay_out(root, train, test, table):
    """Each class has three tracks of two frames, in a grey that tells the class."""
    for i, c in enumerate(LABELS):
        for name in [*(train.format(c=c, t=t, f=f) for t in range(3) for f in range(2)), test.format(c=c, i=i)]:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (9 + i, 40), (50 * i,) * 3).save(root / name)
    if table:
        (root / table[0]).write_bytes(table[1].encode())
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_data(tmp_path, layout):
    data = read_labelled(lay_out(tmp_path, *LAYOUTS[layout]), 8)
    assert (data.classes, data.image_shape, len(data.train), len(data.test)) == (("0", "2", "14"), (3, 8, 8), 18, 3)
    for split in (data.train, data.test):
        assert np.array_equal(split.images.mean((1, 2, 3)), 50 * split.labels)
    rest, held, _ = data.for_scoring(0.3)
    assert (len(rest), len(held)) == (12, 6)
    assert not set(zip(rest.labels, rest.tracks, strict=True)) & set(zip(held.labels, held.tracks, strict=True))


def test_plain_class_folders_are_scored_on_held_out_images(tmp_path):
    data = read_labelled(lay_out(tmp_path, "sign {c}/{t}{f}.png", "sign {c}/x.png", None))
    assert [len(part) for part in data.for_scoring(0)[:2]] == [18, 3]


def test_images_without_labels(tmp_path):
    root = lay_out(tmp_path, *LAYOUTS["gtsrb"])
    for text, saying in [
        (TABLE.replace("ClassId", "Height"), "gives no labels"),
        (TABLE.replace("00001.ppm;9;2\n", ""), "00001.ppm has no label"),
        (TABLE + "00001.ppm;9;0\n", "two labels"),
        (TABLE.replace(";14", ";15"), "class 15, but none to train on"),
    ]:
        (root / "GT-final_test.csv").write_text(text)
        with pytest.raises(InputError, match=saying):
            read_labelled(root)
    (root / "GT-final_test.csv").unlink()
    with pytest.raises(InputError, match=r"have no labels\. Put GT-final_test"):
        read_labelled(root)
    with pytest.raises(InputError, match="has no labels"):
        read_labelled(root / "GTSRB/Final_Test/Images")


def test_an_unreadable_image_is_named(tmp_path):
    (lay_out(tmp_path, *LAYOUTS["btsc"]) / "Training/00002/bad.ppm").write_text("P6 9 9 255 ")
    with pytest.raises(InputError, match=r"bad\.ppm cannot be read"):
        read_labelled(tmp_path)


X, Y = np.arange(4 * 64, dtype=np.uint8).reshape(4, 8, 8), np.array([7, 10, 7, 10])


@pytest.mark.parametrize(("x", "y"), [(X[..., None], Y[:, None]), (X / 255, Y * 1.0), (X.astype(int), Y.astype("S"))])
def test_archives_as_users_save_them(tmp_path, x, y):
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y)
    data = read_labelled(tmp_path / "d.npz")
    assert (data.classes, data.train.labels.tolist()) == (("7", "10"), [0, 1, 0, 1])
    assert np.array_equal(data.train.images[..., 0], X)


@pytest.mark.parametrize(
    ("arrays", "saying"),
    [
        ({"x_train": X}, "no labels (y_train)"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "no labels (y_test)"),
        ({"x_train": X, "y_train": np.eye(4)}, "one whole number or name for each"),
        ({"x_train": X, "y_train": Y * 0}, "1 classes"),
        ({"x_train": X * 1.0, "y_train": Y}, "floats in 0..1"),
        ({"x_train": X[:, None], "y_train": Y}, "(count, height, width, 1 or 3)"),
        ({"x_train": X, "y_train": Y.astype(object)}, "plain arrays"),
    ],
)
def test_bad_archives(tmp_path, arrays, saying):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=re.escape(saying)):
        read_labelled(tmp_path / "d.npz")


@pytest.mark.skipif("PYFEDPRIV_SIGNS" not in os.environ, reason="PYFEDPRIV_SIGNS names no folder of real downloads")
def test_real_downloads():
    sets = [read_labelled(path) for path in Path(os.environ["PYFEDPRIV_SIGNS"]).iterdir() if path.is_dir()]
    assert sets
    assert all(len(data.test) and len(set(data.train.tracks)) < len(data.train) for data in sets)


@given(
    counts=st.lists(st.integers(1, 40), min_size=1, max_size=9),
    share=st.floats(0, 1),
    alpha=st.sampled_from([1e-6, 1e-3, 0.1, 1, 1e6]),
)
def test_a_partition_deals_every_sample_once_and_leaves_no_client_empty(counts, share, alpha):
    labels = np.repeat(np.arange(len(counts)), counts)
    parts = dirichlet_partition(labels, max(1, int(share * len(labels))), alpha, np.random.default_rng(0))
    assert sorted(np.concatenate(parts)) == list(range(len(labels)))
    assert min(map(len, parts)) >= max(1, max(map(len, parts)) - 1)


def test_a_lower_alpha_skews_more():
    labels = np.repeat(np.arange(10), 200)
    low, high = (
        np.mean(
            [np.bincount(labels[p]).max() / 100 for p in dirichlet_partition(labels, 20, a, np.random.default_rng(0))]
        )
        for a in (0.05, 100)
    )
    assert high < 0.25 < 0.6 < low


def test_clients_with_few_classes():
    labels = np.repeat(np.arange(10), 5)
    for each, expected in ((3, {3}), (None, {1, 2, 3, 4})):
        parts = few_classes(labels, 40, each, 30, 0.1, np.random.default_rng(0))
        assert {len(set(labels[part])) for part in parts} == expected
        assert set(map(len, parts)) == {30}
