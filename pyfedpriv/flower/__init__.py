"""Recording a Flower federation, and training one with PPFLex.

## The recorder

It takes a strategy of the Message API or of the older `flwr.server`, and changes nothing in the training. After each
round the folder holds that round's updates, or with `keep=N` those of the last N. A round that cannot be saved is
logged, and the training goes on. Wrap the outermost strategy, to see what reaches the server. With `force=True`, the
first round that is saved replaces the whole of an earlier run.

A client that reports `partition-id` among its metrics gets that number, and keeps it when its node restarts. Others
are numbered by node as they first appear, and `manifest.json` gives each one's latest node. The folder holds the very
updates that leak, so guard it as you guard them.

What the run holds under Flower's own defences:

- SecAgg or SecAgg+: One update a round: the mean of all its clients, under the defence `secure`. The protocol clips
  BatchNorm's counters, so they are left out.
- `LocalDpMod`: No defence unless you declare it, since the server cannot see a mod. Give `defence=` the mod itself or
  text, or give `attack` a `--defence`.
- Client-side clipping that the strategy orders: `noise:sigma=0,clip=` that round's norm, unless you declare another
  defence.
- Clipping and noise on the server: The updates as they arrived.

## PPFLex

Flower's server is the coordinator, and holds that key. Each node is a client: `--node-config "pyfedpriv-name='ada'"`
names it, or else its `partition-id` is its place in the alphabetical roster. The mod keeps the app's result on the
node, answers with the number of examples alone, and sends shares straight to the three servers. Your strategy gets one
reply a round, which holds the mean.

- **The app's training is unchanged.** Before round 1 it is called once more, to explore. The mod then finds the model
  as its layers run, and guides every torch optimiser that steps it. The arrays must be the model's whole state dict,
  by name or as a list. Under `local-bn`, the node's own statistics are put into each message that it gets. The
  server's never move, so score on the nodes.
- **The file** gives the hosts, the protocol, the timeouts, `algorithm` and `defence`. The rounds and the training are
  the app's.
- **Strategies** of the Message API that need only the mean work, such as FedAvg, FedAvgM, FedAdam and FedProx. Krum,
  medians, QFedAvg and the wrappers for differential privacy need each client's reply, and are refused. So is the older
  `flwr.server` API. Your strategy's own `start` runs. It must send every node of a round the same arrays and
  configuration, or the servers refuse the mean.
- **Put the mod first**, so that no other one sees the reply after it.

Flower's server learns the means, the guidance, and each node's name, number of examples and which of its tensors
changed. Training metrics, such as the loss, stay on the node. Evaluation metrics and the text of the app's own errors
reach the server as before. A node with the mod refuses to train for a server without the strategy, and sends no arrays
in any reply. A node without the mod is sent no weights to train.

**Flower ships the ClientApp's code from the server's side.** Whoever submits the app can take the mod out, so a node's
owner must check the app that it runs, and keep the deployment's file and its key outside the app. Flower's simulation
holds every node's state in one process, and hides nothing.

**A node cannot check the weights that it is sent,** since a strategy may compute any. Of the checks on the
coordinator, the servers' two hold: all nodes of a mean started alike, and no two means of a round, or from the same
weights, differ by a node. But Flower's server can still send all nodes crafted weights, or call a repeat a new round
and change one bit of them. So you trust it not to.
"""
