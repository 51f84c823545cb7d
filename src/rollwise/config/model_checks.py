"""Settings of the model that cannot work together with others."""

from collections.abc import Iterator

from rollwise.config.schema import Config


def model_faults(config: Config) -> Iterator[str]:
    model = config.model
    if model.quantization and not model.lora:
        yield "model.quantization=nf4 freezes the weights, so it needs an adapter to train. Set model.lora=true."
    if model.quantization and config.sampling.engine == "vllm":
        yield (
            "With model.quantization=nf4, vLLM would sample from other weights than the learner's. "
            "Set sampling.engine=native, or model.quantization=null."
        )
    if model.quantization and config.cluster.engine == "ray":
        yield "model.quantization=nf4 runs on one device. Set cluster.engine=local, or model.quantization=null."
    if model.train_vision and model.lora:
        yield "model.train_vision trains the vision tower in full, which an adapter cannot hold. Remove model.lora."
    if model.train_vision and config.cluster.engine == "ray":
        yield "model.train_vision runs on one device. Set cluster.engine=local, or model.train_vision=false."
