"""What a client can do to protect its update.

Each defence is a subclass of `Defence`, and a `DefenceChain` runs several in order. A new built-in one joins `KINDS` in
`spec.py`. What is imported here loads without torch, since `--help` lists the defences.
"""

from .chain import NONE, DefenceChain
from .hooks import Defence
from .spec import CHOICES, DefenceSpec, load_defence, parse_defence

__all__ = ["CHOICES", "NONE", "Defence", "DefenceChain", "DefenceSpec", "load_defence", "parse_defence"]
