"""The kinds of job that a sweep file can name."""

from .attack import AttackJob
from .base import Job
from .classification import LabelsJob, TrainJob

JOBS: dict[str, Job] = {"attack": AttackJob(), "train": TrainJob(), "labels": LabelsJob()}
