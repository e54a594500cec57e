"""That the fake GPU catches what a real one refuses, and what we promise of a GPU's flags and waits."""

import numpy as np
import pytest
import torch
from fake_gpu import DeviceFault, fake_gpu
from pyfedpriv.kernels import kernels_for

from pyfedpriv import Observer, Task, Unmixing, Update
from pyfedpriv.attacks.inversion import fused
from pyfedpriv.attacks.unmixing import bank, mixture
from pyfedpriv.attacks.unmixing.probe import Probe
from pyfedpriv.chips.sem.conditions import Conditions
from pyfedpriv.core.apart import plain_torch
from pyfedpriv.core.devices import choose_device, tensor_float
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Pairs
from pyfedpriv.engine.training.one_copy import PlannedModel
from pyfedpriv.engine.training.recording import named_tensors
from pyfedpriv.models.segmenters import ResidualSegmenter, UNet


def leaves_a_gradient_on_the_host(x):
    x.requires_grad_().register_hook(lambda gradient: gradient + torch.ones(3))
    x.sum().backward()


FAULTS = {
    "a new tensor": lambda x: x + torch.ones(3),
    "an array": lambda x: x @ torch.from_numpy(np.ones(3, "f")),
    "a model": lambda x: torch.nn.Linear(3, 1)(x),
    "a stacked number": lambda x: torch.stack([x[0], torch.tensor(1.0)]),
    "a host's sum": lambda x: torch.zeros(()).add_(x.sum()),
    "device indices": lambda x: torch.ones(3)[x.long()],
    "a comparison": lambda x: x.equal(x.cpu()),
    "numpy": lambda x: (2 * x)[1:].numpy(),
    "asarray": np.asarray,
    "a generator": lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    "inside vmap": torch.func.vmap(lambda x: x + torch.ones(3)),
    "inside backward": leaves_a_gradient_on_the_host,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fake_gpu_refuses(fault):
    with fake_gpu() as gpu, pytest.raises(DeviceFault):
        FAULTS[fault](torch.ones(3, device="cuda"))
    assert len(gpu.faults) == 1


def test_the_fake_gpu_allows_what_cuda_does():
    with fake_gpu():
        x = torch.nn.Linear(3, 3).cuda()(torch.ones(3).to("cuda")) * torch.tensor(2.0)
        assert (x[torch.tensor([0, 2])].is_cuda, x[np.arange(2)].is_cuda, x.cpu().is_cuda) == (True, True, False)
        assert np.array_equal(torch.zeros(3).copy_(x).detach().numpy(), x.numpy(force=True))


@pytest.fixture
def tiny(priors):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.Conv2d(2, 1, 1))
    before = snapshot(model)
    return Task(model, (1, *priors["metal"].shape)), Update(before, {name: own + 1 for name, own in before.items()})


def test_a_fault_planted_in_an_attack_is_caught(tiny, priors, monkeypatch):
    monkeypatch.setattr(mixture, "gram", lambda rows: torch.eye(len(rows)).double())
    with fake_gpu(), pytest.raises(DeviceFault, match=r"both cuda:0 and cpu.*mixture\.py"):
        Observer(tiny[0], priors, Unmixing(), device="cuda").attack(tiny[1])


def test_real_images_beside_rendered_ones_keep_to_the_device(tiny, priors):
    masks = priors["metal"]
    mixed = priors | {"metal": Pairs(masks.names, masks.pixels, np.float32(0.3) + masks.pixels / np.float32(4))}
    with fake_gpu() as gpu:
        result = Observer(tiny[0], mixed, Unmixing(batches=3, replays=0), device="cuda").attack(tiny[1])
    assert (gpu.faults, list(result.shares)) == ([], list(priors))


def test_a_bank_takes_one_pass_and_waits_for_the_gpu_once(tiny, priors):
    classes, passes = list(priors.values()), []
    with fake_gpu() as gpu:
        probe = Probe(*tiny, torch.device("cuda"))
        bank.sketch(probe, classes, Conditions(), 0)
        probe.task.model.register_forward_hook(lambda *_: passes.append(1))
        gpu.waits = 0
        found = bank.simulate(probe, [classes] * 2, Conditions(), 3, False, 0, lambda *_: None)
        assert (len(found.classes), found.effects.weights.is_cuda, len(passes), gpu.waits) == (160, True, 1, 1)


def test_the_triton_kernels_are_given_device_tensors_alone(monkeypatch):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    with fake_gpu() as gpu, monkeypatch.context() as patch:
        patch.setattr(fused, "kernels_for", kernels_for)
        x = torch.ones(2, 1, 4, 4, device="cuda")
        matching = fused.Matching([x[0]], 0.5, x.new_ones(1))
        matching.differentiate(rows := matching.rows([x]), matching.measure(rows).factors, x[0].flatten())
        fused.add_total_variation(x, x.clone(), 1)
        assert gpu.launches == 6
        for model in (UNet(2, 1), ResidualSegmenter(2, 1, "group")):
            planned = PlannedModel(model.cuda(), x)
            planned.backward(planned.forward(x, named_tensors(model)))
            gpu.waits = 0
            planned.backward(planned.forward(x, named_tensors(model)))
            assert gpu.waits == 0
    assert gpu.launches > 100


def test_the_flags_of_a_gpu_are_put_back(monkeypatch):
    def flags():
        cudnn = torch.backends.cudnn
        return (
            cudnn.deterministic,
            cudnn.benchmark,
            cudnn.conv.fp32_precision,
            torch.backends.cuda.matmul.fp32_precision,
        )

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = flags()
    with fake_gpu():
        choose_device("cuda")
    with pytest.raises(KeyboardInterrupt), plain_torch(), tensor_float(False):
        inside = flags()
        raise KeyboardInterrupt
    assert (inside, flags()) == ((True, False, "ieee", "ieee"), before)
