"""Per-sample gradients, for unmixing and for membership inference: by rules, on the engine, or by autograd."""
