"""Files made to do harm, a full disk, and Ctrl-C."""

import errno
import html
import json
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import gdstk
import numpy as np
import pytest
import torch

from pyfedpriv.core.output.folders import write_together

NAMES = ["../x", "<script>", "=1+1"]


class Code:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def library(*cells):
    made = gdstk.Library()
    made.add(*cells)
    made.write_gds("lib.gds")


def cycle():
    first, second = gdstk.Cell("A"), gdstk.Cell("B")
    library(first.add(gdstk.rectangle((0, 0), (1, 1)), gdstk.Reference("B")), second.add(gdstk.Reference("A")))


def arrayed(shape, side):
    leaf = gdstk.Cell("LEAF").add(shape)
    library(leaf, gdstk.Cell("TOP").add(gdstk.Reference(leaf, columns=side, rows=side, spacing=(2, 2))))


def claiming(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    Path("scll/metal/z.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))))


CELLS = ("cells", "lib.gds", "--layer", "a=0/0", "--out", "out")
ATTACK = ("attack", "--priors", "scll")
MODEL = f"{Path(__file__).parents[2]}/examples/own_model.py:build"
HOSTILE = {
    "contains itself": (cycle, CELLS),
    "1,024,000,000 shapes": (lambda: arrayed(gdstk.rectangle((0, 0), (1, 1)), 32_000), CELLS),
    "corners in a cell": (lambda: arrayed(gdstk.regular_polygon((0, 0), 1, 150), 900), CELLS),
    "is 10000x10000 pixels, past the limit": (lambda: claiming(10_000), ATTACK),
    "z.png is past the limit": (lambda: claiming(2**31 - 1), ATTACK),
    "holds code": (lambda: torch.save(Code(), "a.pt"), (*ATTACK, "--model", MODEL, "--before=a.pt", "--after=a.pt")),
}


@pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.cuda), reason="caps the address space of CPU torch")
@pytest.mark.parametrize("saying", HOSTILE)
def test_it_is_refused_within_4_gb(cli, priors_folder, saying):
    shutil.copytree(priors_folder, "scll")
    make, arguments = HOSTILE[saying]
    make()
    command = ["sh", "-c", 'ulimit -v 4000000 && exec "$@"', "sh", sys.executable, "-m", "pyfedpriv", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert saying in done.stderr
    assert not any(Path(name).exists() for name in ("ran", "out", "audit"))


def test_a_cells_name_stays_a_name(cli):
    generator, cells = np.random.default_rng(0), [gdstk.Cell(name) for name in [*NAMES, "plain"]]
    for cell in cells:
        cell.add(*(gdstk.rectangle(*generator.random((2, 2)), layer=layer) for layer in (1, 1, 2, 2)))
    library(*cells)
    cli("cells", "lib.gds", "--layer=<b>=1/0", "--layer==1+1=2/0", "--size=16", "--select=all", "--out=scll")
    assert {path.parent for path in Path().rglob("*.png")} == {Path("scll"), Path("scll/<b>"), Path("scll/=1+1")}
    cli("simulate", "--client=scll/<b>", "--client=scll/=1+1", "--width=2", "--depth=1", "--rounds=1", "--out=run")
    cli(*ATTACK, "--run=run", "--method=inversion", "--engine=reference", "--iterations=1")
    page, result = Path("audit/private/report.html").read_text(), json.loads(Path("audit/result.json").read_text())
    assert {prior["name"] for prior in result["priors"]} == {*NAMES, "plain"}
    assert "<script" not in page
    assert all(name in html.unescape(page) for name in NAMES)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_write_that_stops_leaves_the_earlier_result(cli, priors_folder, monkeypatch, error):
    run = ("simulate", *(f"--client={path}" for path in priors_folder.iterdir()), "--width=2", "--rounds=1")
    sent = [f"out/run/round-0001/{name}.safetensors" for name in ("before", "client-0", "client-1")]
    commands = {"manifest": (*run, "--out=out/run"), "mean": ("aggregate", *sent, "--out=out/mean.safetensors")}
    for command in commands.values():
        cli(*command)
    earlier, write = files("out"), Path.write_bytes
    for name, command in commands.items():

        def failing(path, data, name=name):
            write(path, data[: len(data) // 2])
            if name in path.name:
                raise error

        monkeypatch.setattr(Path, "write_bytes", failing)
        assert ("disk is full" if isinstance(error, OSError) else "Aborted") in cli(*command, "--force", code=1).stderr
        assert files("out") == earlier


@pytest.mark.parametrize("at", "abc")
def test_ctrl_c_while_files_move_does_not_mix_two_results(cli, monkeypatch, at):
    old, new = ({Path("out", name): data for name in "abc"} for data in (b"old", b"new"))
    write_together(old)
    replace = Path.replace

    def interrupted(source, target):
        replace(source, target)
        if target.name == at:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_together(new)
    assert files("out") == new
