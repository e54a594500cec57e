"""Runs many copies of one model, each with weights of its own. It knows nothing of attacks.

A copy is a prior of an inversion, a shadow client, or a batch whose per-sample gradients are wanted.

`tracing` records the calls that a model makes. `layers` recognises those that we have kernels for, and joins
neighbours. `passes` turns the layers into launches, forwards and backwards, and `torch_calls` runs whatever is left.
A `plan` holds those passes. It trains copies `side_by_side`, stands in for a model `under_autograd`, and gives
`per_sample` gradients. `race` chooses among ways to do one job, and `graphs` replays the winner on a GPU.

## Which engine runs

Every way is first compared with plain autograd on your model. `attack` names the one that ran, and says why it passed
over others.

- The inversion. Tried in this order on a CPU: `five-pass with CPU kernels`, `five-pass`. Raced on a GPU: Five passes
  with our Triton kernels, with cuDNN in TF32, and in float32, each as a CUDA graph. If none of those serves: The same
  without a graph, `vmap`, `reference`.
- Per-sample gradients. Tried in this order on a CPU: `CPU kernels`. Raced on a GPU: Triton kernels, and cuDNN in TF32.
  If none of those serves: Plain autograd.
- Shadow rounds of a standard recipe. Tried in this order on a CPU: `side by side with CPU kernels`. Raced on a GPU: Up
  to 512 side by side: Triton kernels, and cuDNN in TF32 under `vmap`, each as a graph. If none of those serves: The
  same without a graph, then the next row.
- Shadow rounds of your `--train`. Tried in this order on a CPU: `CPU kernels`, with a process for each core. Raced on
  a GPU: Graphed passes of Triton kernels, and of cuDNN in TF32. If none of those serves: Plain autograd.

A GPU times every entrant that agrees, and remembers the fastest for that card, software and shapes. The winner is
checked again in each run. A seed repeats a result as long as the same engine runs. `--engine` restricts the inversion
to `five-pass`, `vmap` (the exact second derivative, batched by `torch.func`) or `reference` (plain autograd, one prior
at a time).

A model can be recorded if it makes the same calls whatever the values. There are kernels for convolutions without
groups (also strided and transposed), Batch-, Group- and InstanceNorm, ReLU and LeakyReLU, 2x2 max-pooling,
`interpolate`, sums and concatenations. Any other call, and a layer with tied weights, runs in torch, at the price of a
change of layout before and after. A model with more than three such calls for each convolution trains on plain torch.
`five-pass` without our kernels takes any model whose parameters are used only in 2-D convolutions, linear layers,
PReLU and normalisations.

## Your training function

It stays as it is, with its own optimiser, loss and schedule. Calling the model that it is handed runs the plan under
autograd, and gives autograd's weights and running statistics within float32's noise. Dropout draws the same numbers.

- A plan is made for each shape of batch and each state of the model's modes, frozen layers and settings, up to eight.
- A call without gradients, under autocast, with keywords or on a model with hooks, such as Opacus's, goes to the
  model's own `forward`.
- So does every call of a model that keeps values on itself, or draws random numbers apart from its activations.
- If the function does what no plan can, such as two forward passes before a backward one, the round starts again on
  plain torch.
- The plan is compared with autograd again at its 2nd, 4th, 8th and so on step, in case the model reads something that
  changes.

Rounds train side by side only if the model draws no random numbers, since they would depend on a copy's company.

## Rounding

TF32 and float16 keep 10 bits, so an engine's image gradient is not exact. Its cosine with the exact one must reach 0.9
under the default objective, and 0.99 under the paper's, which bears less. Those limits come from rounding every
convolution's factors and results to fewer and fewer bits on a CPU, until the attack's results gave way.

## The inversion in five passes

- **Five passes, not seven.** The image gradient is a directional derivative along the weights, so two ordinary
  gradients and a difference give it. ReLU and max-pool replay their first choices in the second pass, or their jumps
  would swamp the difference. It is tried with three steps, so a model that curves sharply, or a loss that barely moves
  the gradient, still finds one that passes the check. With 10 bits the step is eight times as long.
- **A fused loss.** The matching loss over all layers takes two passes over the gradients, and total variation one.
- **Chunks.** Priors advance together within `--memory`, and on a CPU within the cache. A GPU that runs out of memory
  halves the chunk and goes on.
"""
