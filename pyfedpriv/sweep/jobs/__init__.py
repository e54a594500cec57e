"""The kinds of job that a sweep file can name."""

from .attack import AttackJob
from .base import Job
from .classification import LabelsJob, TrainJob
from .defend import DefendJob

JOBS: dict[str, Job] = {"attack": AttackJob(), "defend": DefendJob(), "train": TrainJob(), "labels": LabelsJob()}
