"""Checkpoints, as users save them.

- `.safetensors`, or any other: Tensors by name.
- `.pt`, `.pth`, `.ckpt`, `.bin`, `.tar`: Tensors or NumPy arrays from `torch.save`, beside anything else. Objects,
  such as Hydra's configuration or your dataclass, are skipped, and no code from the file runs. A pickled model in
  place of its state dict is refused.
- `.npz`: Arrays by name, or Flower's list, in the order of `model.state_dict()`.
- `.index.json`, one of its shards, or a folder from `save_pretrained`: The whole checkpoint. A missing shard is
  refused.

- Weights may lie under any key, with the prefixes of DataParallel, `torch.compile`, Lightning or Opacus. Of several
  sets, name one: `--after last.ckpt:ema`.
- Half precision rounds most of a small update away. BatchNorm's counters may be floats, and its statistics missing.
- `--after` may hold only the tensors sent. Or give `--difference` (after less before) or `--gradient`.
- **PEFT:** an adapter's file fits the model with its adapters. If `--before` is one too, the frozen base comes from
  `--model`, whose function must load it.
- **FedBN:** files and lists may leave out the normalisation layers, which then start from the values that `--model`
  gives them.
- Counters that run backwards are refused as swapped. Without counters, an update that raises the loss is `undecided`.
- `aggregate` averages every tensor, and takes no lists.
"""
