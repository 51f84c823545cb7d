"""What a run with images needs checked before its weights load."""

from rollwise.config.schema import SELF, Config
from rollwise.data.dataset import Data
from rollwise.errors import InputError


def require_image_support(config: Config, data: Data) -> None:
    if not data.train.has_images and not (data.eval and data.eval.has_images):
        return
    if config.sampling.engine == "vllm":
        raise InputError("The data has images, which rollwise does not send to vLLM. Set sampling.engine=native.")
    if config.environment.has_agent:
        raise InputError(
            "The data has images, and an agent's endpoint takes only text. Use environment.tools or "
            "environment.factory in place of the agent, or remove the images."
        )


def require_trainable_images(config: Config, has_images: bool) -> None:
    """`has_images` is about the rows that are trained on."""
    if config.model.train_vision and not has_images:
        raise InputError(
            "model.train_vision is set, but no training prompt has an image that the model sees, so the vision tower "
            "would learn nothing. Remove the setting, or give a vision model data with images."
        )
    if has_images and config.has_teacher and (config.teacher.url is not None or config.teacher.name != SELF):
        raise InputError(
            "The data has images, which only the starting model can read as a teacher. Set teacher.name=self, or train "
            "on the teacher's answers, with algorithm.preset=sft."
        )
