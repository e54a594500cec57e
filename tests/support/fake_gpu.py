"""A GPU's rules without a GPU, so that a tensor left on the host fails a test on any machine.

Tensors keep real values in the host's memory, since our code branches on values. A mark on each storage says where it
would be. Operations then refuse what CUDA refuses: operands from both sides, NumPy's view of a device tensor, and a
generator from the other side. CUDA graphs are not imitated, and the numba kernels stand in for the fused losses. The
engine's Triton kernels are only checked for where their tensors are. They compute nothing, so they lose every race.
"""

import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pyfedpriv.attacks.inversion import fused

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_EITHER = None  # What torch's C++ makes like some other tensor. It cannot see our marks, so this fits both sides.
_TAKING_SCALARS = {"fill_", "masked_fill", "masked_fill_", "where", "index_fill_"}  # And all pointwise operations.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {"item", "tolist", "equal", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


class DeviceFault(RuntimeError):
    pass


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def _place(tensor):
    return getattr(_storage(tensor), "place", CPU)


def _put(results, place):
    for tensor in _tensors([results]):
        _storage(tensor).place = place
    return results


def _named(device):
    return CUDA if isinstance(device, int) or torch.device(device).type == "cuda" else CPU


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.place = _named(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self.place


class _Operations(TorchDispatchMode):
    """Sees every operation, also inside backward passes and vmap. It checks the operands and marks the results."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, operands = func.overloadpacket.__name__, list(_tensors([args, list((kwargs or {}).values())]))
        result = func(*args, **(kwargs or {}))
        if name in ("copy_", "set_") or func.is_view:
            return result
        places = [_place(each) for each in operands]
        if CUDA in places and CPU in places:
            loose = name in _TAKING_SCALARS | _INDEXING or torch.Tag.pointwise in func.tags
            fixed = name in _INDEXING or name.endswith("_")  # Their first operand cannot be a host's number.
            for at, (operand, place) in enumerate(zip(operands, places, strict=True)):
                is_index = name in _INDEXING and any(operand is index for index in args[1])
                if place == CPU and not is_index and not (loose and operand.ndim == 0 and not (fixed and at == 0)):
                    self.gpu.refuse(f"{name} got tensors on both cuda:0 and cpu")
        self.gpu.operations += CUDA in places
        return _put(result, CUDA if CUDA in places else CPU if CPU in places and not _scalars(operands) else _EITHER)


def _scalars(operands):
    """Whether the host's operands are mere numbers beside tensors that may be on either side."""
    return _EITHER in map(_place, operands) and all(each.ndim == 0 for each in operands if _place(each) == CPU)


class FakeGpu(TorchFunctionMode):
    """Sees Python's calls. `faults` keeps what was refused, as the code under test may catch the error.

    `operations` counts those on the device, and `waits` the times that the host would have waited for it.
    """

    def __init__(self):
        super().__init__()
        self.faults, self.operations, self.waits, self.launches = [], 0, 0, 0

    def refuse(self, fault):
        frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_stack()]
        self.faults.append(f"{fault}, at {[frame for frame in frames if '/pyfedpriv/' in frame][-2:]}")
        raise DeviceFault(self.faults[-1])

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            if (name := func.__self__.__name__) in ("device", "is_cuda", "is_cpu"):
                place = _place(args[0]) or CUDA
                return {"device": place, "is_cuda": place == CUDA, "is_cpu": place == CPU}[name]
            return func(*args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, args[0], args[1:], kwargs)
        operands = list(_tensors([args, list(kwargs.values())]))
        place = CUDA if CUDA in map(_place, operands) else _place(operands[0]) if operands else CPU
        if name in ("numpy", "__array__") and place == CUDA:
            if not kwargs.get("force"):
                self.refuse("can't convert cuda:0 device type tensor to numpy")
            return self._moved("cpu", args[0].detach(), (), {}).numpy()
        if name == "untyped_storage" or name == "storage":
            return func(*args)
        self.waits += name in _WAITING and place == CUDA
        if asked := kwargs.get("device") is not None:
            place, kwargs["device"] = _named(kwargs["device"]), CPU
        for generator in (each for each in (*args, *kwargs.values()) if isinstance(each, torch._C.Generator)):
            if generator.device != place:
                self.refuse(f"{name} on {place} got a generator on {generator.device}")
        if name in ("as_tensor", "asarray") and operands and operands[0] is args[0]:
            return self._moved("to", args[0], (place,), {"dtype": kwargs.get("dtype")})
        result = func(*args, **kwargs)
        fresh = asked or not operands or name in ("new_tensor", "__deepcopy__")
        return _put(result, place) if fresh else result

    def _moved(self, name, tensor, args, kwargs):
        places = [_place(each) if isinstance(each, Tensor) else each for each in (*args, kwargs.pop("device", None))]
        places = [_named(each) for each in places if isinstance(each, str | torch.device)]
        here = _place(tensor)
        there = {"cpu": CPU, "cuda": CUDA}.get(name) or (places[0] if places else here)
        given = [each.dtype if isinstance(each, Tensor) else each for each in (*args, kwargs.pop("dtype", None))]
        dtype = next((each for each in given if isinstance(each, torch.dtype)), tensor.dtype)
        if here == there:
            return tensor.to(dtype, **kwargs)
        self.waits += not kwargs.get("non_blocking")
        return _Copy.apply(tensor.to(dtype, **kwargs), there)


class _Copy(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor, place):
        return _put(tensor.clone(), place)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.place = _place(inputs[0])

    @staticmethod
    def backward(ctx, gradient):
        return _Copy.apply(gradient, ctx.place), None


def _stand_ins(gpu):
    """In place of `fused.kernels_for`: the CPU's, which must be given device tensors alone."""

    def launch(function):
        def run(*args, **kwargs):
            if CPU in map(_place, _tensors(args)):
                gpu.refuse(f"the kernel {function.__name__} got a tensor on cpu")
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                own = [each.contiguous() if isinstance(each, Tensor) else each for each in args]
                result = function(*own, **kwargs)
                if own[0] is not args[0]:  # They take rows without gaps, and may have changed them.
                    args[0].copy_(own[0])
                return _put(result, CUDA)

        return run

    def passes(*args):
        made = launch(import_module("pyfedpriv.kernels.cpu.matching").LayerPasses)(*args)
        return SimpleNamespace(sums=launch(made.sums), combine=launch(made.combine), row_multiple=16)

    variation = import_module("pyfedpriv.kernels.cpu.total_variation").add_total_variation
    return lambda *_: SimpleNamespace(LayerPasses=passes, add_total_variation=launch(variation))


def _launch_checker(gpu):
    def launch(*args, **_):
        gpu.launches += 1
        if CPU in map(_place, _tensors(args)):
            gpu.refuse("a Triton kernel got a tensor on cpu")

    return lambda kernel, grid: launch


@contextmanager
def fake_gpu():
    import torch._dynamo  # Which torch's optimisers import, and which must not see the patches.

    gpu, backward = FakeGpu(), torch.autograd._engine_run_backward

    def watched_backward(*args, **kwargs):
        with gpu:  # torch leaves a mode while it runs a call, and hooks run inside this one.
            return backward(*args, **kwargs)

    cuda = {
        "is_available": lambda: True,
        "get_device_name": lambda *_: "no card",
        "synchronize": lambda *_: None,
        "device_count": lambda: 1,
        "mem_get_info": lambda *_: (10**9, 10**9),
        "device_of": nullcontext,
        "is_current_stream_capturing": lambda: False,
        "_lazy_init": lambda: None,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.object(torch, "Generator", _Generator))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", watched_backward))
        stack.enter_context(patch.object(fused, "kernels_for", _stand_ins(gpu)))
        if find_spec("triton"):
            stack.enter_context(patch("triton.runtime.jit.KernelInterface.__getitem__", _launch_checker(gpu)))
        stack.enter_context(_Operations(gpu))
        yield stack.enter_context(gpu)
