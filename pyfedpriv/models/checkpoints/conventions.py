"""How libraries save a model otherwise than as its state dict: without norms, as adapters, or under other names."""

import sys
from collections import defaultdict

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def local_norms(model: nn.Module) -> list[set[str]]:
    """Each set of tensors that FedBN may keep on the clients. Code picks them by their type, or by their name."""
    names = list(model.state_dict())
    layers = dict(model.named_modules(remove_duplicate=False))
    of_batch_norms, of_all_norms = (
        {name for name in names if isinstance(layers.get(name.rpartition(".")[0]), kinds)}
        for kinds in (_BatchNorm, _NORMS)
    )
    by_name = [{name for name in of_all_norms if word in name} for word in ("bn", "norm")]
    return [of_batch_norms, of_all_norms, *by_name]


def adapter_names(model: nn.Module) -> dict[str, str]:
    """The model's name for each name that PEFT gives a tensor in an adapter's file.

    PEFT wraps a layer, keeps each adapter's tensors in a dict under the adapter's name, and saves them without that
    name. Of several adapters, the file is taken to hold the one that is trained.
    """
    candidates: defaultdict[str, list[str]] = defaultdict(list)
    for place, layer in model.named_modules():
        if not hasattr(layer, "base_layer") and not hasattr(layer, "original_module"):
            continue
        prefix = f"{place}." if place else ""
        for kind, adapters in layer.named_children():
            for name in adapters.state_dict() if isinstance(adapters, nn.ModuleDict | nn.ParameterDict) else ():
                inner = name.split(".")[1:]
                saved = {"modules_to_save": inner, "lora_magnitude_vector": [kind]}.get(kind, [kind, *inner])
                candidates[prefix + ".".join(saved)].append(f"{prefix}{kind}.{name}")
    trained = {name for name, value in model.named_parameters(remove_duplicate=False) if value.requires_grad}
    chosen = {saved: [name for name in names if name in trained] or names for saved, names in candidates.items()}
    return {saved: names[0] for saved, names in chosen.items() if len(names) == 1}


def pretrained_names(model: nn.Module) -> dict[str, str]:
    """The model's name for each name that `save_pretrained` writes. Since transformers 5, the two may differ."""
    loading = sys.modules.get("transformers.core_model_loading")  # Any model of that library has imported it.
    if loading is None or not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return {}
    state = model.state_dict()
    names = {id(value): name for name, value in state.items()}
    saved = loading.revert_weight_conversion(model, dict(state))
    return {name: names[id(value)] for name, value in saved.items() if id(value) in names}
