"""Makes the header of a run's config.yaml, for a new run or one that goes on."""

from importlib.metadata import version

from rollwise.api.inputs import Job
from rollwise.api.resuming import FIX, date_of, has_trained
from rollwise.config.changes import changed
from rollwise.errors import InputError
from rollwise.loop.listener import Listener
from rollwise.records.format import FORMAT, Header
from rollwise.records.reading import Run
from rollwise.tasks.digest import code_digest

_LIBRARIES = ("rollwise", "torch", "transformers", "peft")
_SHAPE_EVALUATION = ("eval.", "data.", "reward.functions", "sampling.", "environment.")


def header_for(earlier: Run | None, job: Job, fingerprint: str, step: int, listener: Listener) -> Header:
    """All but the plan, which needs the model. Refuses data or code that the run cannot go on with."""
    config = job.config
    names = [
        *(each.name for each in config.reward.functions),
        *config.environment.tools,
        config.environment.factory or "",
    ]
    code, compared_from = code_digest(names, job.functions), 0
    if earlier is not None and earlier.header["data"] != fingerprint and has_trained(earlier):
        raise InputError(
            f"The training prompts are not those that {earlier.paths.root} began with, so its place among them has no "
            f"meaning. The data has changed, or data.*, or what run.eval_every holds out. {FIX}"
        )
    if earlier is not None and step:
        if edited := earlier.header["code"] != code:
            if step == config.run.steps:
                raise InputError(
                    f"{earlier.paths.root} has finished, and was trained with other code for its rewards or tools. "
                    "Choose another run.dir to train with this code, or raise run.steps to go on with it."
                )
            listener.notice("Changed: the code of the rewards, the tools or the environment.")
        rescored = edited or any(
            change.key.startswith(_SHAPE_EVALUATION) and not change.is_placement
            for change in changed(earlier.config, config)
        )
        compared_from = step + 1 if rescored else min(earlier.header["compared_from"], step + 1)
    return Header(
        format=FORMAT,
        versions={name: version(name) for name in _LIBRARIES},
        data=fingerprint,
        code=code,
        began=date_of(earlier).isoformat(),
        compared_from=compared_from,
        plan={},
    )
