"""Reads a job's data. It imports torch only to learn whether a model sees the data's images."""

from functools import cache

from rollwise.config.schema import Config
from rollwise.data.dataset import Data, load_data
from rollwise.data.row_images import SeesImages
from rollwise.trainer.job import Job


def read_data(job: Job, hold_out: bool) -> Data:
    config = job.config
    return load_data(
        config.data,
        hold_out=hold_out,
        given=job.data,
        supervised=config.is_supervised,
        seeded=config.environment.openenv is not None,
        sees_images=sees_images(config),
    )


def sees_images(config: Config) -> SeesImages:
    @cache
    def sees() -> bool:
        from rollwise.models.loading import load_config
        from rollwise.models.processor import find_processor

        return find_processor(config.model, load_config(config.model)) is not None

    return sees
