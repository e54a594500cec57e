"""The kinds of job that a sweep file can name."""

from .attack import AttackJob
from .base import Job
from .classification import LabelsJob, TrainJob
from .defend import DefendJob
from .records import RecordsJob

JOBS: dict[str, Job] = {
    "attack": AttackJob(),
    "records": RecordsJob(),
    "defend": DefendJob(),
    "train": TrainJob(),
    "labels": LabelsJob(),
}
