import pytest

from pyfedpriv import InputError
from pyfedpriv.data.images.pairing import holds_pairs, paired


def touch(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names.split():
        (folder / name).touch()


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("x.tif", "x_mask.tif"),
        ("img_0.png", "gt_0.png"),
        ("x.tif xx.tif y.tif", "x_mask.tif xx_mask.tif y_mask.tif"),
        ("img_1.png img_10.png img_2.png", "gt_1.png gt_10.png gt_2.png"),
        ("21_training.tif 22_training.tif", "21_manual1.gif 22_manual1.gif"),
        ("01_test.tif 21_training.tif", "01_manual1.gif 21_manual1.gif"),
        ("left.png right.png", "segleft.png segright.png"),
        ("a.png b.png c.png", "a-label.png B_gt.png seg_c.png"),
        ("t009.tif t010.tif", "man_seg9.tif man_seg10.tif"),
        ("case_001_0000.png case_002_0000.png", "case_001.png case_002.png"),
        (
            "ulm_0_19_leftImg8bit.png bonn_0_19_leftImg8bit.png",
            "ulm_0_19_gtFine_labelIds.png bonn_0_19_gtFine_labelIds.png",
        ),
        ("a_img_1.png b_img_1.png a_img_2.png", "a_gt_1.png b_gt_1.png a_gt_2.png"),
        ("r1_c2.png r2_c1.png", "r1_c2_mask.png r2_c1_mask.png"),
    ],
)
def test_an_evident_pairing_is_taken_and_told(tmp_path, caplog, images, masks):
    touch(tmp_path / "images", images), touch(tmp_path / "masks", masks)
    found = {image.name: mask.name for image, mask in paired(tmp_path).values()}
    assert found == dict(zip(images.split(), masks.split(), strict=True))
    assert any(f"{image} with {mask}" in caplog.text for image, mask in found.items())


@pytest.mark.parametrize(
    ("images", "masks", "saying"),
    [
        ("x.tif y.tif", "x_mask.tif x_gt.tif y_mask.tif y_gt.tif", "could go with y_gt.tif or with y_mask.tif"),
        ("x.tif", "x.png x_mask.png", "x.tif could go with x.png or with x_mask.png"),
        ("21_test.tif 22_test.tif", "21_manual1.gif 21_manual2.gif 22_manual1.gif 22_manual2.gif", "could go with"),
        ("1.png 2.png", "1_2.png 2_1.png", "could go with"),
        ("a.png a.tif b.png", "a.png b.png", "differ only in their ending"),
        ("img_0.png", "gt_1.png", "is in only one of"),
        ("img_0.png img_1.png", "gt_1.png gt_2.png", "img_0 is in only one of"),
        ("a.png b.png c.png", "a_mask.png c_mask.png", "b is in only one of"),
        ("cat_1.png dog_2.png", "dog_1.png cat_2.png", "is in only one of"),
        ("a.png b.png", "a.npy b.npy", r"a\.npy is in a format that is not read"),
        ("a.png b.png", "a.png b_mask.nii.gz", r"b_mask\.nii\.gz is in a format that is not read"),
        ("a.png", "notes.txt", "holds no masks"),
    ],
)
def test_any_other_is_refused_with_its_cause(tmp_path, images, masks, saying):
    touch(tmp_path / "images", images), touch(tmp_path / "masks", masks)
    with pytest.raises(InputError, match=saying):
        paired(tmp_path)


@pytest.mark.parametrize("names", ["x.tif x_mask.tif", "img_0.png gt_0.png img_1.png gt_1.png"])
def test_pairs_side_by_side(tmp_path, names):
    touch(tmp_path, names)
    assert holds_pairs(tmp_path)
    assert [path.name for pair in paired(tmp_path).values() for path in pair] == names.split()


@pytest.mark.parametrize("names", ["", "a_mask.png b_mask.png", "GT.png AND.png", "seven_seg#0_1.png clock#0_1.png"])
def test_masks_alone_are_no_pairs(tmp_path, names):
    touch(tmp_path, names)
    assert not holds_pairs(tmp_path)
