"""PPFLex on several hosts.

## The configuration file

- `coordinator`, `servers`. `HOST:PORT`, and a list of three.
- `clients`. The roster of names. After a change, restart every role with the new file.
- `classes`. The class folders' names in the order of the logits, or a count for 0, 1, 2 and so on. Leave it out for
  any model but a classifier.
- `labels`. The highest label in a segmenter's masks, on any host. Default: 1.
- `certificates`. Their folder. Paths are relative to the file. Default: `certificates`.
- `ledgers`. A folder that lasts, where a server records its openings and a client what it has spent. Default:
  `ledgers` in `certificates`.
- `seed`, `first_weights`. The only seed that this client accepts, and the digest of first weights that follow from
  none.
- `epsilon`. This client's budget under `dpsgd`. Default: What this file's `rounds` spend.
- `model`, `train`. `FILE.py:FUNCTION`. Each host runs its own copy; no code is sent. Default: TwoCNN, and the built-in
  training.
- `loss`, `channels`, `input_mean`, `input_std`, `output_key`. How a segmenter is fed and scored.
- `defence`. What each client does before it shares its update.
- `protocol`, `inputs`. The MP-SPDZ protocol, and `shares` or `masks`, which the next section explains.
- `min_clients`. The parties open no mean of fewer. At 2, each client learns the other's update. Default: 3.
- `timeout`. Seconds for one message, and for each 6 MB of an upload. Raise it for `spdz2k`. It cannot raise the 60 s
  that a party waits for a peer or an invited client to connect: that is MP-SPDZ's `CONNECTION_TIMEOUT`, fixed when it
  is built. Default: 60.
- `train_timeout`. Seconds for a client's training in a round, and again for its whole upload. Default: 3600.
- `patience`. Seconds to wait for the whole roster at the start, and to keep trying after a failure. Default: 300.
- `algorithm`. Or `fedavg`: secure means with no guidance. Default: `ppflex`.
- `size`. Images are resized to this many pixels a side, and a segmenter's real pairs are cut to it. Default: 32.
- `rounds`, `epochs`, `batch_size`, `optimiser`, `rate`, `rate_decay`, `server_momentum`, `explore_epochs`,
  `explore_rate`. As in `pyfedpriv train --help`.

## Protocols

With `shares`, the default, a client splits its values itself. With `masks` it adds random values that it gets from the
servers in shares, and checks those first where servers may cheat. `spdz2k` refuses `shares`, since a client does not
know the key that authenticates them. Under `psreplicated2k` each part of a mask comes from two servers and is
compared; the usual check by triples is too weak modulo 2^64. An opened mean is taken from all three servers, which
must agree. Every pairing gives the same bits as the `local` back end.

In a deployment, clients upload `shares` side by side, each as soon as it has trained. Adding shares takes no message
between the servers, so each server adds them as they arrive, and gives its party the sum to check and open. `masks`
come from the parties, which serve one client at a time, so those clients upload in turn once all have trained.

## On one host

`train --backend mp-spdz` runs the parties on one host, for measuring.

`aggregate` takes the same flags. The command compiles our program, makes throwaway certificates, and starts and stops
the parties. **It hides nothing, because one process holds every update.** If a party fails, the command says why, and
repeating it goes on from the last finished round. With `--refresh` the parties keep each client's guidance shares on
disk, so a client uploads them once either way.

## Defences

Shares hide an update, but the mean is opened. `defence = "noise:sigma=0.01,clip=1"`, or any other built-in one, has
each client apply it to its exploration and to every update. `dpsgd` needs the built-in training. Under `local-bn`, a
client gets its own statistics back.

The random numbers never follow the coordinator's seed. They are SHAKE-256 of the client's private key and of the very
update that they cover; under `dpsgd`, of its images, its starting point and each step's gradients. So nobody else can
work them out, and noise is repeated only with the same update, which cannot be averaged away. Whoever gets hold of the
key can test a guess at an update, so guard it after the training too.

## The budget under DP-SGD

A client writes each update into `NAME.json` in `ledgers` before it sends it, and prints what it has spent when it
starts and ends. It leaves the training once another update would take it past the `epsilon` in its own file, whatever
the coordinator's `rounds`. The very same update counts once. Restarts and later trainings add to the same record,
since they use the same images. For another training, raise `epsilon`, or remove that file if all the images are new.

## Why a mean cannot be split

A mean is opened to 36 bits, and the coordinator knows each client's weight in it. If the clients' values lay on a
coarse grid, only one choice of them would give that mean. So a client first takes its values off the grid, with the
same secret random numbers:

- bfloat16 or float16, also after conversion to float32: Each one moved to a random place among the numbers that round
  to it.
- Whole numbers, such as BatchNorm's counter: The same, so a mean of unequal counters may be off by one.
- Under `quantise`: Each level, spread evenly over its gap.
- Under `topk`: Noise in place of the dropped changes, up to the size of the least that is kept.
- A tensor that fewer than `min_clients` clients changed, such as a layer that the others froze: Zeros. It keeps its
  value in that round, and the coordinator says so. With `shares`, that costs a second upload.

A tensor that nobody changed keeps its value exactly. Shares are as large under `topk` and `quantise` as without, so
here those save no bytes. `train`, `simulate` and `defend` take none of these steps.

## Checks on the coordinator

With its shares, a client tells the servers the training, the round, a digest of the weights, guidance and settings
that it started from, how it was weighed, which tensors it changed, and a keyed hash of its update.

Here are the ways in which a coordinator could cheat, and who stops each:

- Sending clients different models (Pasquini et al. (https://arxiv.org/abs/2111.07380)), or weighing one above its
  share: The servers, which open a mean only if all its clients say the same and their weights are their shares of the
  samples.
- Opening two means that differ by a client: The servers, which record each opening in `ledgers` before they make it. A
  second mean of that round, or from the same weights with a client in common, must have the same clients. Either none
  of their updates may differ, or at least `min_clients`.
- Sending all clients crafted weights: Each client. It is sent the last mean, asks all three servers whether they
  opened that one, and works out the weights and guidance itself.

The round then ends with the cause, and nothing is opened. Under Flower, only the first two checks hold.

## First weights

A client accepts first weights that its own model gives from the coordinator's seed, or that its model already holds,
such as pretrained ones. Otherwise it refuses, and prints their digest. That happens if only the coordinator has the
model's function, or if another processor or release of torch initialises it differently. If you know where the weights
come from, add `first_weights = "DIGEST"` to the client's file. It then accepts no others. Until the first round ends,
they are in the coordinator's `progress.safetensors`.

The same line resumes a training of which the servers have no record. The coordinator prints it.

## Who gets in

MP-SPDZ listens on every interface and accepts a client that shows no certificate. So a party runs in a network
namespace that holds nothing but loopback. Its server is the only way in: it admits a connection only with the very
certificate that the roster has for that name, and carries the traffic between parties over the same kind of TLS.

That needs Linux with unprivileged user namespaces, which Docker's default profile and Ubuntu 24.04 turn off. Otherwise
give `--no-isolate`, and let a container or firewall close every port but the server's own. Other users of that host
can then reach the party.

Each server takes one whole input from each client, refuses a mean of fewer than `min_clients`, and empties the sum as
it is opened. A client checks that all three servers run with its own `min_clients` before it sends a share.

## When something fails

- A client dies or stalls: After `timeout` or `train_timeout`, the others upload again without it, and do not train
  again. It can join again at any time.
- A client cannot reach a server, or has its certificate wrong: It names that server. After two tries the round goes on
  without it; after five in a row it exits.
- A party or a server dies; a share is changed under `psreplicated2k` or `spdz2k`: All three parties start afresh,
  under `spdz2k` with a new MAC key, and the round is repeated. Each server prints the cause that it saw.
- Too few clients, or a fault that lasts: After `patience` the coordinator exits with the cause.
- The servers refuse a mean: The coordinator exits at once with the cause.
- A server loses its ledger: Clients cannot check the last mean, and the training cannot go on.
- The coordinator stops: Repeat its command, without `--force`, which starts again. Clients wait `patience` for it.

Once a round may have been opened, the coordinator repeats it only with the very same clients and updates. If just then
a client is lost for good, or restarts with other data, another key or another device, the training cannot go on; start
a new one with a fresh seed.

If the model loads fixed weights, a fresh seed does not change them, so the servers refuse to train from them again
with one client more or fewer. Their owners can allow it by emptying their ledgers. Whoever saw both first means can
then work out that client's update.

## Tests

`make test` checks the client and the deployment against stand-in parties. With `MP_SPDZ_HOME` set, the same tests also
run on real ones, and every protocol meets a client that is killed in its upload and parties that are killed in a
round. Each of the three cheats is played by a coordinator in the test, on real parties under all four protocols.
`PYFEDPRIV_EXCHANGES` names a folder of exchanges recorded from MP-SPDZ, to replay. `make fuzz` runs the frame reader
under AddressSanitizer for a minute.
"""
