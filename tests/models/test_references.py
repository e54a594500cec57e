"""The user's code in scripts, packages and installed libraries, here and on a sweep's workers."""

import sys
from pathlib import Path

import pytest
import torch

from pyfedpriv import InputError
from pyfedpriv.core.plugins import load_function
from pyfedpriv.sweep.packing import Packed


@pytest.fixture(autouse=True)
def apart(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [place for place in sys.path if not Path(place).is_relative_to(tmp_path.parent)])
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]


def package(folder, importing="from ..sizes import WIDTH", width=3, initialisers=True):
    Path(folder, "nets").mkdir(parents=True)
    Path(folder, "sizes.py").write_text(f"WIDTH = {width}")
    Path(folder, "unused.py").write_text("")
    Path(folder, "nets/unet.py").write_text(f"{importing}\ndef build(): return WIDTH")
    for place in ("", "nets") if initialisers else ():
        Path(folder, place, "__init__.py").write_text("")


@pytest.mark.parametrize(
    ("reference", "options"),
    [
        ("lab/nets/unet.py:build", {}),
        ("lab/nets/unet.py:build", {"initialisers": False}),
        ("lab/nets/unet.py:build", {"importing": "from lab.sizes import WIDTH"}),
        ("lab.nets.unet:build", {}),
        ("lab.nets.unet:build", {"importing": "from lab.sizes import WIDTH", "initialisers": False}),
    ],
)
def test_a_function_in_a_package_loads_here_and_on_a_worker(reference, options, tmp_path):
    package("lab", **options)
    assert load_function(reference)() == 3
    packed = Packed.code(Path(reference))
    assert {name for name in packed.sources if "__init__" not in name} == {"lab/sizes.py", "lab/nets/unet.py"}
    Path("lab").rename("gone")
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]
    for width in (4, 5):  # A worker runs one version after another.
        with Packed(packed.reference, packed.sources | {"lab/sizes.py": b"WIDTH = %d" % width}).unpacked() as there:
            assert load_function(there)() == width


def test_packages_of_one_name_are_kept_apart():
    folders = ["first/lab", "second/lab", "json"]
    for width, folder in enumerate(folders):
        package(folder, width=width)
    assert [load_function(f"{folder}/nets/unet.py:build")() for folder in folders] == [0, 1, 2]


def test_an_installed_module_travels_by_name():
    with Packed.code(Path("sweeps/torch.nn.functional:mse_loss")).unpacked() as there:
        assert load_function(there) is torch.nn.functional.mse_loss


@pytest.mark.parametrize(
    ("reference", "saying"),
    [("lab.none:build", "no module lab.none"), ("lab.sizes:build", "no function called"), ("lab", "not name a")],
)
def test_what_is_missing_is_named(reference, saying):
    package("lab")
    with pytest.raises(InputError, match=saying):
        load_function(reference)


def test_a_spawned_process_finds_a_scripts_functions():
    Path("script.py").write_text(
        "import multiprocessing\n"
        "def double(number): return 2 * number\n"
        "def run():\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        return pool.apply_async(double, [2]).get(120)\n"
    )
    assert load_function("script.py:run")() == 4
