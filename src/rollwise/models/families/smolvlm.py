"""SmolVLM, whose first models are of type idefics3. Its language model is a Llama."""

from rollwise.models.vision import Vision


class SmolVLM(Vision):
    model_types = frozenset({"idefics3", "smolvlm"})
