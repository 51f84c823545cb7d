from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoConfig, LlamaConfig

from rollwise.config.loading import load
from rollwise.errors import InputError
from rollwise.models import memory_plan
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.loading import load_meta_model
from rollwise.models.lora import add_adapter
from rollwise.models.memory_plan import GIB, DeviceBudget, plan_devices, plan_memory, resident_bytes
from rollwise.models.shape import ModelShape

H100, H100_BYTES = ComputeConfig("cuda", "bfloat16", False), int(0.9 * 79 * GIB)
LLAMA_8B = LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_key_value_heads=8
)


def eight_billion(settings):
    config = load({"model.name": "llama-8b"} | settings).config
    meta_model = load_meta_model(config.model, LLAMA_8B)
    if config.model.lora:
        with torch.device("meta"):
            add_adapter(meta_model, config.model.lora, 0)
    return ModelShape.of(meta_model), config


def test_a_gpu_keeps_rounded_weights_only_with_memory_to_spare():
    shape, config = eight_billion({})
    needed = sum(resident_bytes(shape, config, H100, DeviceBudget(0, 1, 1), learns=True).values())

    def keeps(compute, spare):
        return plan_memory(shape, config, compute, 2048, needed + spare * GIB, learns=True).keep_rounded

    assert keeps(H100, 900) and not keeps(H100, 15) and not keeps(replace(H100, device="cpu"), 900)


def test_full_training_of_8b_is_refused_on_80_gb_with_the_estimate_and_remedies():
    shape, config = eight_billion({"algorithm.kl_coef": 0.04})
    assert shape.weights == 8_030_261_248
    with pytest.raises(InputError, match=r"needs about 1\d\d\.\d GiB .*model\.lora=true.*algorithm\.kl_coef=0"):
        plan_memory(shape, config, H100, 2048, H100_BYTES, learns=True)


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("longest", [2048, 22528])
def test_lora_on_8b_is_planned_within_80_gb(longest, staleness):
    shape, config = eight_billion({"model.lora": True, "algorithm.kl_coef": 0.04, "run.max_staleness": staleness})
    resident = resident_bytes(shape, config, H100, DeviceBudget(H100_BYTES, 1, 1), learns=True)
    assert "the reference" not in resident and sum(resident.values()) < 33 * GIB
    sizes = plan_memory(shape, config, H100, longest, H100_BYTES, learns=True)
    assert sizes.cache_tokens >= 2 * longest
    assert sizes.recompute or longest == 2048


def test_eight_gpus_train_8b_in_full_and_colocated_samplers_make_room():
    settings = {"cluster.engine": "ray", "cluster.learners": 8, "algorithm.kl_coef": 0.04}
    shape, config = eight_billion(settings | {"cluster.samplers": 8, "cluster.colocate": True})
    shared = DeviceBudget(H100_BYTES, learners=1, samplers=1)
    parts = resident_bytes(shape, config, H100, shared, learns=True)
    assert parts["weights"] == parts["the reference"] == parts["optimizer"] / 2 == 4 * shape.weights / 8
    colocated = plan_devices(shape, config, H100, 2048, [shared], learns=True)
    apart = plan_devices(
        shape, config, H100, 2048, [DeviceBudget(H100_BYTES, 1, 0), DeviceBudget(H100_BYTES, 0, 1)], learns=True
    )
    assert colocated.offload_sampler and not apart.offload_sampler
    assert colocated.micro_batch_tokens == apart.micro_batch_tokens and colocated.cache_tokens < apart.cache_tokens


def test_the_sampler_frees_its_weights_only_where_that_helps():
    shape, config = eight_billion({})
    needed = sum(resident_bytes(shape, config, H100, DeviceBudget(0, 1, 1), learns=True).values())
    assert not plan_memory(shape, config, H100, 2048, 2 * needed, learns=True).offload_sampler
    assert plan_memory(shape, config, H100, 2048, needed, learns=True).offload_sampler
    with pytest.raises(InputError, match=r"run\.max_staleness=0"):
        plan_memory(*eight_billion({"run.max_staleness": 1}), H100, 2048, needed, learns=True)


def test_the_plain_paths_whole_logits_are_planned():
    def small_mamba(vocab_size):
        sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": vocab_size}
        return ModelShape.of(load_meta_model(config.model, AutoConfig.for_model("mamba", **sizes)))

    config = load({"model.name": "mamba"}).config
    plan_memory(small_mamba(1000), config, H100, 16384, 22 * GIB, learns=True)
    plan_memory(small_mamba(248320), config, H100, 16384, 22 * GIB, learns=False)
    with pytest.raises(InputError, match=r"activations 2[3-6]\.\d"):  # the logits are 23 GiB of them
        plan_memory(small_mamba(248320), config, H100, 16384, 22 * GIB, learns=True)


def test_the_copy_for_update_norm_is_planned_and_named():
    def total(settings):
        return sum(resident_bytes(*eight_billion(settings), H100, DeviceBudget(0, 1, 0), learns=True).values())

    shape, config = eight_billion({"batch.minibatches": 2})
    assert total({"batch.minibatches": 2}) - total({}) == 4 * shape.weights
    with pytest.raises(InputError, match=r"the copy for update_norm 29\.9.*batch\.minibatches=1"):
        plan_memory(shape, config, H100, 2048, H100_BYTES, learns=True)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Puts this process in the given cgroups, on a machine of 1,000 GiB with no swap."""

    def make(own, limits):
        (tmp_path / "own").write_text(own)
        for name, limit in limits.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{limit}\n")

    monkeypatch.setattr(memory_plan, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory_plan, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000 * GIB, available=900 * GIB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    return make


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/slurm/job/step\n", {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 10 * GIB}),
        ("0::/system.slice/a:b.service\n", {"system.slice/a:b.service/memory.high": 10 * GIB, "b/memory.max": 1}),
        ("4:memory:/job/step\n1:cpu:/other\n0::/\n", {"memory/job/memory.limit_in_bytes": 10 * GIB}),
        ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": 10 * GIB}),
        ("0::/\n", {"memory.max": 10 * GIB}),
    ],
    ids=["slurm", "systemd", "slurm-v1", "docker-v1", "docker"],
)
def test_the_limit_of_the_own_cgroup_or_an_ancestor_is_used(cgroups, own, limits):
    cgroups(own, limits)
    assert memory_plan.usable_memory("cpu") == 8 * GIB


def test_a_gpu_run_checks_the_main_memory_that_it_needs(cgroups):
    def check(gib, settings, learns=True):
        cgroups("0::/job\n", {"job/memory.max": gib * GIB})
        notices = []
        memory_plan.check_host_memory(*eight_billion(settings), H100, learns, notices.append)
        return notices

    assert check(64, {}) == check(32, {}, learns=False) == check(32, {"model.lora": True}) == []
    with pytest.raises(InputError, match=r"59\.8 GiB of main memory to write a checkpoint.*32\.0 GiB"):
        check(32, {})
    with pytest.raises(InputError, match=r"29\.9 GiB of main memory to load"):
        check(16, {}, learns=False)
    assert "merged model/" in check(16, {"model.lora": True})[0]


def test_the_entropys_gradient_is_planned_as_one_more_chunk_of_logits():
    def logits(settings):
        shape, config = eight_billion(settings)
        large = replace(shape, vocab_size=2**20)  # or 4,096 rows of logits would cap the estimate
        return resident_bytes(large, config, H100, DeviceBudget(0, 1, 0), learns=True)["logits"]

    assert logits({"algorithm.entropy_coef": 0.01}) - logits({}) == 4 * memory_plan.LOGITS_PER_CHUNK["cuda"]


def test_a_teacher_is_planned_for_and_one_that_does_not_fit_is_refused():
    shape, config = eight_billion({"model.lora": True, "teacher.name": "larger"})
    device = DeviceBudget(H100_BYTES, 1, 1)
    alone = sum(resident_bytes(shape, config, H100, device, learns=True).values())
    taught = resident_bytes(replace(shape, teacher=shape), config, H100, device, learns=True)
    assert taught["the teacher"] == sum(taught.values()) - alone == 2 * shape.weights
    with pytest.raises(InputError, match=r"the teacher 6\d\.\d.*teacher\.url"):
        plan_memory(replace(shape, teacher=replace(shape, weights=33 * 10**9)), config, H100, 2048, H100_BYTES, True)


@pytest.mark.parametrize(("lora", "copies"), [(True, 0), (None, 1)])
def test_the_starting_model_is_held_once_as_teacher_and_reference(lora, copies):
    shape, config = eight_billion({"model.lora": lora, "teacher.name": "self", "algorithm.kl_coef": 0.1})
    parts = resident_bytes(shape, config, H100, DeviceBudget(H100_BYTES, 1, 1), learns=True)
    assert parts.get("the teacher", 0) + parts.get("the reference", 0) == copies * 2 * shape.weights


@pytest.mark.parametrize(("gib", "shares"), [(70, False), (30, True)])
def test_lora_shares_the_base_weights_only_where_two_copies_do_not_fit(gib, shares):
    assert plan_memory(*eight_billion({"model.lora": True}), H100, 2048, gib * GIB, learns=True).share_base == shares


def test_8b_needs_nf4_on_16_gb():
    with pytest.raises(InputError, match=r"model\.quantization=nf4"):
        plan_memory(*eight_billion({"model.lora": True}), H100, 2048, 14 * GIB, learns=True)
    shape, config = eight_billion({"model.lora": True, "model.quantization": "nf4"})
    assert plan_memory(shape, config, H100, 2048, 14 * GIB, learns=True).share_base
