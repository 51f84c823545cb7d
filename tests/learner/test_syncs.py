"""Nothing between an optimizer step's micro-batches waits for the device. A CPU run shows what would."""

import sys
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rollwise.algorithms.losses import LOSSES
from rollwise.algorithms.needs import needs
from rollwise.kernels import attention, tree_attention, varlen_attention
from tests.tiny import Rig, episode_of, samples_of

SAMPLES = samples_of([episode_of([1, 5, 6 + index // 3], range(4 + index, 16 + index)) for index in range(6)])
EVERY_TERM = {"algorithm.kl_coef": 0.1, "algorithm.entropy_coef": 0.1, "algorithm.aggregation": "sequence"}


class ValueReads(TorchDispatchMode):
    """Lists the operations whose result, or its shape, has to be known on the host. It sees backward passes too."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
            reads = any(each is not None and each.dtype == torch.bool for each in arguments[1])
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if reads:
            self.found.append(function.overloadpacket.__name__)
        return function(*arguments, **(keywords or {}))


class BlockingCopies(TorchFunctionMode):
    """Lists rollwise's copies to and from the device, which on a CPU never reach the dispatcher."""

    package = "rollwise"

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        has_device = any(isinstance(each, torch.device) for each in (*arguments, *keywords.values()))
        copies = name in ("to", "tensor", "as_tensor") and has_device and not keywords.get("non_blocking")
        is_ours = sys._getframe(1).f_globals["__name__"].startswith(self.package)
        if is_ours and (copies or name in ("cpu", "tolist", "numpy", "new_tensor")):
            self.found.append(name)
        return function(*arguments, **keywords)


def learn_watched(rig, watching):
    """Takes a step to warm up, and then one in which each run of micro-batches is inside `watching()`."""
    rig.learn(SAMPLES)
    run, batches = rig.learner.runner.run, []

    def watched(samples, check, work, idle):
        with watching():
            run(samples, check, lambda batch: (batches.append(batch), work(batch)), idle)

    rig.learner.runner.run = watched
    rig.learn(SAMPLES)
    assert len(batches) > 1


def syncs_of(folder, settings=None, **options):
    found = []

    @contextmanager
    def watching():
        with ValueReads(found), BlockingCopies(found):
            yield

    learn_watched(Rig(folder, settings, micro=45, **options), watching)
    return set(found)


@pytest.mark.parametrize("loss", sorted(LOSSES.keys() - {"sft"}))  # which is only `-logprobs`, and needs a dataset
def test_no_built_in_loss_syncs(tiny, no_compiler, loss):
    assert not syncs_of(tiny, {"algorithm.loss": loss} | EVERY_TERM)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"batch.minibatches": 2, "sampling.top_k": 5, "algorithm.correction": "sequence_mask"}),
        ("gemma3_text", {"model.lora": True}),
        ("qwen3_5_text", {}),
    ],
)
def test_nor_does_a_dense_model(model_of, no_compiler, family, settings):
    assert not syncs_of(model_of(family), settings, dtype="bfloat16", recompute=True)


def causal_mask(queries, keys):
    """torch cannot make its own under a dispatch mode."""
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def test_nor_does_the_layout_for_flash_attention(tiny, no_compiler, monkeypatch):
    monkeypatch.setattr(tree_attention, "supports_flash", lambda *_: True)
    monkeypatch.setattr(varlen_attention, "supports_flash", lambda *_: False)
    monkeypatch.setattr(attention, "causal_lower_right", causal_mask)
    assert not syncs_of(tiny)


def test_the_syncs_that_remain_are_seen(tiny, no_compiler, monkeypatch):
    assert syncs_of(tiny, {"sampling.top_p": 0.9}) == {"nonzero"}
    assert "_local_scalar_dense" in syncs_of(tiny, loss=needs()(lambda tokens: -tokens.logprobs))
    assert syncs_of(tiny, loss=needs(whole_batch=True)(lambda tokens: -tokens.logprobs)) == {"cpu"}
    monkeypatch.setattr(tree_attention, "to_device", lambda values, device: torch.as_tensor(values, device=device))
    monkeypatch.setattr(BlockingCopies, "package", __name__)
    assert syncs_of(tiny) == {"as_tensor"}
