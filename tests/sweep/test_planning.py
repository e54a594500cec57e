from pathlib import Path

import gdstk
import pytest
from PIL import Image

from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.settings import Experiment, Fleet, Leak, Trial
from pyfedpriv.sweep.driver import plan_sweep
from pyfedpriv.sweep.grid import read_grid, read_parts
from pyfedpriv.sweep.jobs import JOBS
from pyfedpriv.sweep.jobs.base import resolved
from pyfedpriv.sweep.tables import Mean, csv_bytes

EXAMPLES = Path(__file__).parents[2]


def keys():
    points = plan_sweep(Path("sweep.toml")).points
    return {point.key for point in points}, {point.shared_key for point in points}


@pytest.mark.parametrize(
    ("tail", "saying"),
    [
        ("[grid]\nlambda_dumy = [0]", "no key 'lambda_dumy' in [grid]. Did you mean lambda_dummy?"),
        ("aplha = 1", "Did you mean alpha?"),
        ("[gird]\nalpha = [1]", "Did you mean grid?"),
        ("[[cases]]\nwidht = 2", "in [[cases]]"),
        ("[grid]\nalpha = [0.5, 1.5]", "alpha must be at most 1"),
        ("[grid]\nalpha = 0.5", "alpha must be a list"),
        ("[grid]\nalpha = []", "alpha must be a list"),
        ("[grid]\nalpha = [1, 1.0]", "alpha lists 1.0 twice"),
        ("[grid]\nwidth = [2]", "width is in [grid] and is also"),
        ("[grid]\nseed = [1]", "seeds = [0, 1, 2]"),
        ("lr = 0.1\nrate = 0.1", "lr is another spelling of rate"),
        ("lr = 0.1\n[grid]\nrate = [0.1]", "rate is in [grid] and is also"),
        ("blur = true", "blur must be a whole number"),
        ("client = 'poly'", "client must be a number or 'diffusion' or 'metal'"),
        ("client = 2", "no client 2"),
        ("preset = 'papr'", "preset must be one of"),
        ("term = 'none.py:f'", "term: none.py does not exist"),
        ("[[cases]]\npriors = 'nowhere'", "priors: nowhere is not a folder"),
        ("[[cases]]\ndepth = 5", "depth, size: The model cannot take"),
        ("alpha = ", "not valid TOML"),
        (r'model = "C:\Users\me"', "single quotes"),
        (f"[grid]\nepochs = {[*range(1, 101)]}\nimages = {[*range(1, 101)]}", "2 seeds x 100 epochs x 100 images"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(cli, sweeps, tail, saying):
    sweeps.write(tail)
    cli.fails("sweep", "sweep.toml", "--out", "out", saying=saying)
    assert not Path("out").exists()


def test_other_spellings_name_the_same_points(sweeps):
    sweeps.write("optimiser = 'adam'\n[grid]\nrate = [0.1, 0.2]\n[[cases]]\ndefence = 'quantise:bits=4'\n")
    ours = keys()
    sweeps.write("optimizer = 'adam'\n[grid]\nlr = [0.1, 0.2]\n[[cases]]\ndefense = 'quantize:bits=4'\n")
    assert keys() == ours
    assert len(ours[0]) == 4


def test_only_the_meaning_of_a_file_decides_its_points(sweeps):
    sweeps.write()
    points, federations = keys()
    assert (len(points), len(federations)) == (12, 2)
    sweeps.write("alpha = 0.5\nterm = false\n[grid]\nlambda_dummy = [5.0, 1, 0]\nclient = [0, 1]  # é\n")
    Path("sweep.toml").write_bytes(b"\xef\xbb\xbf" + Path("sweep.toml").read_bytes().replace(b"\n", b"\r\n"))
    assert keys() == (points, federations)


def test_whatever_changes_a_result_changes_its_key(sweeps):
    Path("idea.py").write_text("def term(*arguments):\n    import helper\n")
    Path("helper.py").write_text("a = 1")
    sweeps.write("term = 'idea.py:term'")
    earlier = keys()
    for change, retrains in [
        (lambda: Path("helper.py").write_text("a = 2"), False),
        (lambda: sweeps.write("term = 'idea.py:term'\nalpha = 0.4"), False),
        (lambda: sweeps.write("term = 'idea.py:term'\nalpha = 0.4\ndwell = 5"), True),
        (lambda: Image.new("L", (24, 24), 255).save("scll/metal/CELL000.png"), True),
    ]:
        change()
        now = keys()
        assert not now[0] & earlier[0]
        assert now[1].isdisjoint(earlier[1]) == retrains
        earlier = now


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("examples/**/*.toml")), ids=lambda p: p.name)
def test_the_shipped_files_hold_valid_settings(path):
    if path.name.endswith("fleet.toml"):
        assert len(read_deployment(path).clients) >= 3
        return
    if "" not in (parts := read_parts(path)):
        assert all(part.exists() for part in parts.values())
        return
    grid = read_grid(path)
    grid.require_keys(JOBS[grid.job].defaults)
    defaults = {"attack": Experiment, "defend": Trial, "train": Fleet, "labels": Leak}[grid.job]()
    settle = Fleet.of if grid.job == "train" else lambda values: resolved(defaults, values)
    assert len({settle(JOBS[grid.job].unset(values)) for _, values in grid.points()}) > 1


def test_intervals_are_students():
    assert Mean.of([1, 2, 3]).margin == pytest.approx(4.303 / 3**0.5, abs=1e-3)
    assert Mean.of([1]).margin is None


def test_text_stays_text_in_a_spreadsheet():
    assert csv_bytes([{"a": "=1+1", "b": -1, "c": "x,y"}]) == b'a,b,c\r\n\'=1+1,-1,"x,y"\r\n'


CELLS = """
[[cells]]
priors = "../drawn"
library = "../cells/library.gds"
layers = ["{}"]
boundary = "3/0"
size = 16
"""


def test_missing_priors_are_drawn_from_the_data_s_libraries_as_cells_draws_them(cli, sweeps):
    library = gdstk.Library()
    for number in range(8):
        shapes = [gdstk.rectangle((0, 0), (1 + number, 4 * layer), layer) for layer in (1, 2)]
        library.new_cell(f"NAND2_X{number}").add(*shapes, gdstk.rectangle((0, 0), (16, 16), 3))
    Path("data/cells").mkdir(parents=True)
    library.write_gds("data/cells/library.gds")
    sweeps.write("[[cases]]\npriors = '../drawn'\n" + CELLS.format("metal=1/0") + CELLS.format("poly=2/0"))
    drawn = plan_sweep(Path("sweep.toml"), Path("data")).points
    assert list(drawn[0].plan.inputs["priors"].content) == ["metal", "poly"]
    assert not Path("data/drawn").exists()

    layers = ["--layer=metal=1/0", "--layer=poly=2/0", "--boundary=3/0", "--size=16"]
    cli("cells", "data/cells/library.gds", *layers, "--out=data/drawn")
    Path("data/cells/library.gds").unlink()  # A folder that is there needs no library.
    assert [point.key for point in plan_sweep(Path("sweep.toml"), Path("data")).points] == [p.key for p in drawn]


def test_a_file_of_sweeps_is_checked_whole_and_runs_each_into_its_folder(cli, sweeps):
    sweeps.write("")
    Path("other.toml").write_text(Path("sweep.toml").read_text().replace("[0, 1]", "[0]") + "aplha = 1")
    Path("sweep.toml").write_text(Path("sweep.toml").read_text().replace("[0, 1]", "[1]"))
    Path("both.toml").write_text("sweeps = ['sweep.toml', 'other.toml']")
    cli.fails("sweep", "both.toml", "--out=out", saying="other.toml: there is no key 'aplha'")
    assert not Path("out").exists()
    Path("other.toml").write_text(Path("other.toml").read_text().removesuffix("aplha = 1"))
    cli("sweep", "both.toml", "--out=out", "--workers=1")
    assert sorted(path.parent.name for path in Path("out").glob("*/results.csv")) == ["other", "sweep"]


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("sweeps = 'a.toml'", "sweeps must list files"),
        ("sweeps = ['a.toml', 'b/a.toml']", "two files of one name"),
        ("sweeps = ['...toml']", "cannot name a folder"),
        ("sweeps = ['a.toml']\nseeds = [1]", "no key 'seeds' in a file that lists other sweeps"),
        ("sweeps = ['sweep.toml']", "no key 'sweeps'"),
        ("cells = 'a.gds'", "each opened by a line [[cells]]"),
        ("[[cells]]\npriors = 'a'", "needs each of priors, library, boundary"),
        (CELLS.replace('["{}"]', '"metal=1/0"'), "its layers as a list"),
        (CELLS.format("metal=1/0").replace("16", "2"), "size in [[cells]]"),
        (CELLS.format("metal=1/0"), "library.gds"),
    ],
)
def test_bad_lists_of_sweeps_and_cells_are_refused(cli, text, saying):
    Path("sweep.toml").write_text(text)
    cli.fails("sweep", "sweep.toml", "--out=out", saying=saying)
