"""The kinds of job that a sweep file can name."""

from .attack import AttackJob
from .base import Job

JOBS: dict[str, Job] = {"attack": AttackJob()}
