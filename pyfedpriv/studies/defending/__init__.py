"""The assessment: each defence's trials, and the advice that they give together.

A setting ruins the model if it costs any label, or any figure of `--metric`, more than `--dice-loss`, does worse than
marking every pixel, or diverges. It is never recommended. Among the others that held, the cheapest has the best Dice
or, within 0.01 of that, the fewest bytes. If the undefended Dice is less than a tenth of the way from that of marking
every pixel to 1, the model has learnt nothing yet: nothing is recommended, and only divergence counts as ruin.

Under a defence that changes entries, the table also counts the first audits in which the adapted attack named a wrong
class. Above 5% there is a warning. Masks alone as priors for real images can cause that. An attack whose scores are
not finite fails the command.

## The trials

1. The observer gives up any prior that a client holds, and of real pairs the whole image. If that is over half of a
   class, the two sides halve it. A fifth of each client's images is held out for the Dice.
2. The federation trains once under the defence.
3. Each trial is a fresh client, drawn from one of the folders in turn, that trains one round from that checkpoint.
   Once the lower bound on an AUC passes 0.8, the trials stop. They also stop when the budget is spent. Under cover
   there are `--trials` for every two classes, and each client makes a fresh cover.
4. Each attack scores every trial for each class. Its AUC is that of its best class, with Newcombe's bounds. The
   lower one allows for the choice among attacks and classes, by Bonferroni's rule.
5. For the third question, further clients hold a random half of up to twice `--images` candidates from one folder,
   until `--trials` candidates are scored. Under `secure` the observer is a client, and sees the mean of the others.

The trials reuse the folders' images, so the bounds hold for these folders. To favour the observer, it fits the imaging
and the optimiser on one undefended update that is not scored.

These are the attacks:

- plain: Unmixes the update as if nothing had been done to it.
- adapted: Unmixes with the error that the defence left in each entry added to the covariance, so an entry counts by
  how far it stands out from that. Under `topk` the entries that were not sent count for little. Under `dpsgd` it clips
  its own gradients too. Under `secure` it is a client, and takes out its own update.
- replayed: With `--train`, under cover, and under a defence of your own: replays the training and the defence, and
  averages its shares over `--pool` updates. Under cover it has learnt the first client's microscope, and reads the
  first normalisation too.
- pooled: The adapted attack on the mean of `--pool` updates of one client. They share the checkpoint, and differ in
  the defence's random numbers.

Under cover, as many clients as the budget affords also send an update from each of the training's last ten
checkpoints, with one cover, and the observer fits each checkpoint anew. The attack is scored on the class that showed
most in single rounds. That can show a leak, but `held` then rests on single rounds.

Under `secure`, one client holds a class and the others do not. The page answers two questions for your number of
clients, and for 2, 5, 20 and 50: is that class in the federation, and which client has it? The verdict takes the worse
answer. Each trial's other clients are drawn from its group of about 24 trials, so large federations repeat some.

With no flag it tries cover, two strengths of noise that are scaled to the length of your first update, `secure`,
`topk` and, where the model allows, `dpsgd`. A folder that has a result for these settings keeps its own list, unless
with `--force`.
"""
