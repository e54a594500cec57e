"""What a client can do to protect its update. Each defence is one subclass of `Step`.

A new one joins `KINDS` in `spec.py`. The steps load without torch, since `--help` lists them.
"""

from .spec import CHOICES, NONE, Defence, tidied

__all__ = ["CHOICES", "NONE", "Defence", "tidied"]
