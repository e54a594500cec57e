import argparse
import array
import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import json
import os
import sys
import types
import uuid
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from pyfedpriv import InputError
from pyfedpriv.core import limits
from pyfedpriv.federated.updates import read_update


def build():
    layers = [nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3))]
    return nn.Sequential(*layers, *(nn.Conv2d(3, 3, 1) for _ in range(4)))


@pytest.fixture
def round(cli):
    torch.manual_seed(0)
    model, states = build(), []
    model[4].weight = model[3].weight
    for _ in range(2):
        model.zero_grad()
        model(torch.rand(4, 1, 8, 8)).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
        states.append(copy.deepcopy(model.state_dict()))
    return model, *states


def renamed(state, pattern):
    return {pattern.format(name): value for name, value in state.items()}


def counters(state, change):
    return {name: value if value.is_floating_point() else change(value) for name, value in state.items()}


def lightning(state):
    return {
        "epoch": 3,
        "state_dict": renamed(state, "net.{}") | {"criterion.pos_weight": torch.ones(1)},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3, 1, 3, 3)}}}],
        "hyper_parameters": argparse.Namespace(data=Path("images"), rate=0.1),
        "best": np.float64(0.9),
        "history": np.arange(3),
    }


def arrays(state, change=lambda value: value):
    return collections.OrderedDict((name, change(value.numpy())) for name, value in state.items())


def nvflare(state):
    meta = {"NUM_STEPS_CURRENT_ROUND": np.int64(4), "initial_metrics": np.float32(0.5), "sites": np.array(["a", "b"])}
    return {"model": arrays(state), "train_conf": {"train": {"model": "Net"}}, "meta_props": meta}


HARMLESS = {
    "history": collections.defaultdict(list, loss=[0.5], accuracy=[np.float64(0.9)]),
    "tallies": [collections.defaultdict(kind) for kind in (int, float, dict, set, str, collections.Counter, None)],
    "recent": [collections.deque([1, 2], maxlen=5), collections.deque(), collections.Counter("aab")],
    "chained": [collections.ChainMap({"a": 1}), collections.UserDict(a=1), collections.UserList([1])],
    "sets": [{1, 2}, frozenset("ab"), range(3), slice(2), b"", b"\xff", 1j, array.array("f", [1])],
    "when": [datetime.datetime.now(datetime.UTC), datetime.date.today(), datetime.time(1), datetime.timedelta(1)],
    "settings": types.SimpleNamespace(out=PureWindowsPath("C:/runs"), run=uuid.UUID(int=1), torch=torch.__version__),
    "numbers": {Path("a"): decimal.Decimal("0.1"), datetime.date.min: fractions.Fraction(1, 3)},
    "confusion": np.eye(2),
    "others": [np.random.get_state(), np.zeros((0, 2)), np.array([{}, None]), np.datetime64("2020"), np.str_("a")],
}


def with_torch(shape=lambda state: state, **options):
    return lambda state, path: torch.save(shape(state), path, **options)


def without_ties(state, path):
    model = build()
    model[4].weight = model[3].weight
    model.load_state_dict(state)
    save_model(model, path)


SAVERS = {
    "plain.pt": with_torch(),
    "UPPER.PTH": with_torch(),
    "legacy.pth.tar": with_torch(_use_new_zipfile_serialization=False),
    "nested.pt": with_torch(
        lambda s: {"model": s, "optimizer": {"state": {0: {"buffer": torch.ones(2, 2)}}}, "epoch": 1}
    ),
    "beside.pt": with_torch(lambda s: {**s, "epoch": 1, "loss": torch.tensor(0.5)}),
    "twice the same.pt": with_torch(lambda s: {"model": s, "best": s}),
    "parallel.pt": with_torch(lambda s: renamed(s, "module.{}")),
    "compiled in parallel.pt": with_torch(lambda s: renamed(s, "module._orig_mod.{}")),
    "one part compiled.pt": with_torch(lambda s: {k.replace("2.", "2._orig_mod.", 1): v for k, v in s.items()}),
    "opacus.pt": with_torch(lambda s: {"module_state_dict": renamed(s, "_module.{}")}),
    "lightning.ckpt": with_torch(lightning),
    "double.pt": with_torch(lambda s: {k: v.double() for k, v in s.items()}),
    "averaged counters.pt": with_torch(lambda s: counters(s, lambda count: count + 0.7)),
    "vector counters.pt": with_torch(lambda s: counters(s, lambda count: count[None].float())),
    "nvflare.pt": with_torch(nvflare),
    "arrays.pt": with_torch(arrays, _use_new_zipfile_serialization=False),
    "arrays by column.pt": with_torch(lambda s: arrays(s, lambda value: value.copy("F"))),
    "big-endian arrays.pt": with_torch(lambda s: arrays(s, lambda value: value.astype(value.dtype.newbyteorder(">")))),
    "scalar counters.pt": with_torch(lambda s: counters(s, lambda count: np.int64(count.item()))),
    "arrays beside tensors.pt": with_torch(lambda s: {"weights": arrays(s), "rng": torch.ones(2), "no": np.ones(0)}),
    "list of arrays.pt": with_torch(lambda s: list(arrays(s).values())),
    "in a defaultdict.pt": with_torch(lambda s: collections.defaultdict(list, s)),
    "among containers.pt": with_torch(lambda s: {**s, **HARMLESS}),
    "arrays among containers.pt": with_torch(lambda s: nvflare(s) | HARMLESS),
    "list.pt": with_torch(lambda s: list(s.values())),
    "flower.npz": lambda state, path: np.savez(path, *(value.numpy() for value in state.values())),
    "named.npz": lambda state, path: np.savez_compressed(path, **{k: v.numpy() for k, v in state.items()}),
    "untied.safetensors": without_ties,
}


def same(update, before, after, **tolerance):
    torch.testing.assert_close((update.before, update.before | update.sent), (before, after), **tolerance)


@pytest.mark.parametrize("name", SAVERS)
def test_each_way_of_saving_gives_the_clean_update(round, name):
    model, *states = round
    for state, stage in zip(states, "ab", strict=True):
        SAVERS[name](state, f"{stage} {name}")
    same(read_update(model, Path(f"a {name}"), Path(f"b {name}")), *states, rtol=0, atol=0)


def read(model, before, other, form="after"):
    torch.save(before, "a.pt")
    torch.save(other, "b.pt")
    return read_update(model, Path("a.pt"), **{form: Path("b.pt")})


def test_a_wrapped_model_takes_bare_checkpoints(round):
    model, *states = round
    same(read(nn.DataParallel(model), *states), *(renamed(state, "module.{}") for state in states))


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_half_precision_and_its_rounding_is_no_update(round, kind):
    model, before, after = round
    half = {name: value.to(kind) for name, value in (after | {"0.weight": before["0.weight"]}).items()}
    update = read(model, before, half)
    same(update, before, after | {"0.weight": before["0.weight"]}, rtol=0.01, atol=1e-6)
    assert "0.weight" not in update.moved(model)


def test_a_counter_that_half_precision_has_rounded_is_not_believed(round):
    model, *states = round
    update = read(model, *(counters(state, lambda count: (count * 301).bfloat16()) for state in states))
    assert "1.num_batches_tracked" not in update.sent
    assert "1.num_batches_tracked" in read(model, *(counters(s, torch.Tensor.bfloat16) for s in states)).sent


def test_differences_and_gradients(round):
    model, before, after = round
    same(read(model, before, {name: after[name] - before[name] for name in before}, "difference"), before, after)
    update = read(model, before, [value.grad for value in model.parameters()], "gradient")
    torch.testing.assert_close(update.difference(model)["0.weight"], 0.01 * model[0].weight.grad)
    assert "1.running_mean" not in update.sent


def test_statistics_with_no_known_start_are_not_read_as_a_change(round):
    model, before, after = round
    update = read(model, {name: before[name] for name, _ in model.named_parameters()}, after)
    assert update.sent.keys() <= {name for name, _ in model.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close(update.sent["0.weight"], after["0.weight"])


def test_one_of_several_sets_of_weights_must_be_named(round):
    model, before, after = round
    with pytest.raises(InputError, match=r"several sets of weights.*b\.pt:model, b\.pt:ema"):
        read(model, before, {"model": after, "ema": before})
    same(read_update(model, Path("b.pt:ema"), Path("b.pt:model")), before, after)


class Code:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


def loop():
    nest = {}
    nest |= {key: nest for key in range(30)}
    return nest


@pytest.mark.parametrize(
    ("make", "saying"),
    [
        (lambda before, after: after | {"extra": Code()}, "holds code or objects"),
        (lambda before, after: nvflare(after) | {"extra": np.array([Code()])}, "holds code or objects"),
        (lambda before, after: after | {"extra": collections.deque([Code()])}, "holds code or objects"),
        (lambda before, after: after | {"extra": collections.defaultdict(os.getcwd)}, "holds code or objects"),
        (lambda before, after: build(), "holds code or objects"),
        (lambda before, after: {"model": build(), "ema": after}, "holds code or objects"),
        (lambda before, after: after | {"0.weight": Path("elsewhere")}, "holds code or objects"),
        (lambda before, after: {k: after[k] - before[k] for k in after}, "give it as --difference"),
        (lambda before, after: list(after.values())[:-1], "lists 21 arrays"),
        (lambda before, after: list(after.values())[::-1], "does not fit the model"),
        (lambda before, after: after | {"7.weight": torch.ones(3, 3, 1, 1)}, "the model has no 7.weight"),
        (lambda before, after: {"encoder.w": torch.ones(1)}, "none of 0.weight"),
        (lambda before, after: {"epoch": 3}, "holds no tensors"),
        (lambda before, after: after | {"0.bias": torch.zeros(1).expand(10**12)}, "past the limit"),
        (lambda before, after: loop(), "over 1,000,000 items"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(round, make, saying):
    model, before, after = round
    with pytest.raises(InputError, match=saying):
        read(model, before, make(before, after))
    assert not Path("it ran").exists()


def test_swapped_files_are_named_as_such(round):
    model, before, after = round
    with pytest.raises(InputError, match="look swapped"):
        read(model, after, before)
    with pytest.raises(InputError, match="before less after"):
        read(model, before, {name: before[name] - after[name] for name in before}, "difference")


def test_broken_and_swollen_archives_are_refused(round, monkeypatch):
    model, before, _ = round
    torch.save(before, "a.pt")
    Path("cut.pt").write_bytes(Path("a.pt").read_bytes()[:-200])
    Path("text.ckpt").write_text("version https://git-lfs.github.com/spec/v1")
    np.savez("objects.npz", np.array([Code()]))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**14,)})
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("arr_0.npy", header.getvalue())
    for name in ("cut.pt", "text.ckpt", "objects.npz", "claims.npz"):
        with pytest.raises(InputError, match=f"{name} is not a whole"):
            read_update(model, Path("a.pt"), Path(name))
    assert not Path("it ran").exists()
    np.savez_compressed("swollen.npz", np.zeros(10**6))
    monkeypatch.setattr(limits, "CHECKPOINT_BYTES", 10**6)
    with pytest.raises(InputError, match=r"swollen\.npz unpacks to 8,000,128 bytes"):
        read_update(model, Path("a.pt"), Path("swollen.npz"))


class Evaluated:
    def __reduce__(self):
        return eval, ("open('it ran', 'w')",)


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_beside_the_weights_are_skipped_and_none_of_their_code_runs(round, monkeypatch, zipped):
    model, before, after = round
    module = types.ModuleType("lab_settings")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lab_settings", module)
        module.Config = dataclasses.make_dataclass("Config", ["rate", "weights"], slots=True)
        module.Mode = enum.Enum("Mode", "fast slow")
        module.Attributes, module.Steps = type("Attributes", (dict,), {}), type("Steps", (list,), {})
        for kind in (module.Config, module.Mode, module.Attributes, module.Steps):
            kind.__module__ = "lab_settings"
        settings = module.Attributes(config=module.Config(0.1, torch.ones(2)), mode=module.Mode.fast)
        settings |= {"steps": module.Steps([1, 2]), "optimiser": functools.partial(torch.optim.Adam, lr=0.1)}
        settings |= {"code": Evaluated(), "method": Path.cwd}
        saved = {"state_dict": module.Attributes(after), "hyper_parameters": settings}
        saved |= {"model": model, "loss": nn.BCEWithLogitsLoss()} if zipped else {}
        torch.save(saved, "last.ckpt", _use_new_zipfile_serialization=zipped)
    same(read_update(model, before, "last.ckpt"), before, after)
    assert not Path("it ran").exists() and "lab_settings" not in sys.modules


def sharded(state, pattern, indexed=True):
    Path("saved").mkdir()
    files = {name: pattern.format(1 + (place >= 4)) for place, name in enumerate(state)}
    for file in set(files.values()):
        shard = {name: value.clone() for name, value in state.items() if files[name] == file}
        (torch.save if file.endswith(".bin") else save_file)(shard, f"saved/{file}")
    if indexed:
        Path("saved/model.index.json").write_text(json.dumps({"weight_map": files}))
    return sorted(Path("saved", file) for file in set(files.values()))


@pytest.mark.parametrize(
    ("pattern", "indexed"),
    [("model-0000{}-of-00002.safetensors", False), ("m-0000{}-of-00002.bin", True), ("part{}.safetensors", True)],
)
def test_a_shard_its_index_or_its_folder_gives_the_whole_checkpoint(round, pattern, indexed):
    model, before, after = round
    first, second = sharded(after, pattern, indexed)
    for path in [first, second, *["saved", "saved/model.index.json"] * indexed]:
        same(read_update(model, before, path), before, after)
    second.unlink()
    with pytest.raises(InputError, match=f"lacks {second.name}"):
        read_update(model, before, first)


def test_an_index_must_match_its_shards_and_stay_in_its_folder(round):
    model, before, after = round
    sharded(after, "part{}.safetensors")
    for weight_map, saying in [({"6.bias": "part1.safetensors"}, "lack 6.bias"), ({"a": "../b.pt"}, "own folder")]:
        Path("saved/model.index.json").write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(InputError, match=saying):
            read_update(model, before, "saved")


def test_an_adapters_file_is_read_under_the_names_that_peft_gives():
    def adapters(layer):
        return nn.ModuleDict({"idle": copy.deepcopy(layer).requires_grad_(False), "lab": layer})

    conv, head = nn.Module(), nn.Module()
    conv.base_layer, conv.lora_A = nn.Conv2d(1, 2, 1).requires_grad_(False), adapters(nn.Conv2d(1, 1, 1, bias=False))
    head.original_module, head.modules_to_save = nn.Linear(2, 2).requires_grad_(False), adapters(nn.Linear(2, 2))
    model = nn.ModuleDict({"conv": conv, "head": head})
    names = {"conv.lora_A.weight": "conv.lora_A.lab.weight"}
    names |= {f"head.{name}": f"head.modules_to_save.lab.{name}" for name in ("weight", "bias")}
    before = model.state_dict()
    files = [{f"base_model.model.{saved}": before[name] + step for saved, name in names.items()} for step in (0, 1)]
    for start in (before, files[0]):
        same(read_update(model, start, files[1]), before, before | {name: before[name] + 1 for name in names.values()})
    with pytest.raises(InputError, match=r"lacks conv\.base_layer\.bias"):
        read_update(model, {k: v for k, v in before.items() if k != "conv.base_layer.bias"}, files[1])


@pytest.mark.parametrize("form", [dict, lambda state: [value.numpy() for value in state.values()]])
@pytest.mark.parametrize("local", [("bn",), ("bn", "shortcut")])
def test_fedbn_leaves_the_norms_out_both_ways(form, local):
    layers = {"a": nn.Conv2d(1, 3, 1), "bn": nn.BatchNorm2d(3), "b": nn.Conv2d(3, 3, 1), "shortcut": nn.BatchNorm2d(3)}
    model = nn.ModuleDict(layers)
    before = {name: value for name, value in model.state_dict().items() if not name.startswith(local)}
    after = {name: value + 1 for name, value in before.items()}
    update = read_update(model, form(before), form(after))
    torch.testing.assert_close((update.before, update.sent), (model.state_dict(), after))
