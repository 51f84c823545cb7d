"""Sharded learners against one in this process. Three actors serve every test, as three ranks or as two."""

import os
import re

import psutil
import pytest
import ray
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import rollwise
from rollwise.config.loading import load
from rollwise.config.schema import ModelSettings
from rollwise.distributed import weight_sync
from rollwise.distributed.launch import start_actors
from rollwise.distributed.placement import reserve
from rollwise.distributed.sampler_pool import SamplerPool
from rollwise.distributed.sharded_learner import ShardedLearner
from rollwise.errors import InputError, InterruptedRunError, RunError
from rollwise.kernels.stochastic_rounding import stochastic_round
from rollwise.learner import checkpoints
from rollwise.learner.data_parallel import local_shard
from rollwise.models.compute_config import ComputeConfig
from rollwise.models.distribution import Distribution
from rollwise.models.memory_plan import MemoryPlan
from rollwise.samplers.protocol import Request, SamplingParams
from rollwise.trainer.signals import Interrupt
from tests.families import test_vision
from tests.learner.test_gradients import across_sequences, with_token_advantages, within_sequences
from tests.learner.test_learner import PRESETS, stale_samples
from tests.tiny import Rig, assert_close, episode_in, make_tokenizer, plain_logprobs, plain_model, samples_of
from tests.tiny_vision import chat_for, save_vision_model

FAST = {"optimizer.lr": 1e-3}
LORA = {"model.lora.rank": 4, "algorithm.kl_coef": 0.1, "optimizer.lr": 1e-3}  # the third rank has no row of A


@pytest.fixture(scope="module")
def actors_and_handles(two_nodes):
    settings = {"cluster.engine": "ray", "cluster.learners": 3}
    with reserve(load(settings).config, on_gpus=False, cpus=1) as placement:
        assert len(set(placement.nodes.values())) == 2
        yield start_actors(placement, print)


@pytest.fixture(scope="module")
def learners_of(actors_and_handles):
    """Gives a sharded learner, and a local one with the same settings."""
    joined, actors = [], actors_and_handles[0].ranks

    def make(size, folder, settings=FAST, micro=4096, dtype="float32", recompute=False, loss=None):
        notices = []
        sharded = ShardedLearner(actors[:size], notices.append)
        if len(joined) != size:
            ray.get([actor.run.remote(dist.destroy_process_group) for actor in joined])
            sharded.join("cpu")
            joined[:] = sharded.ranks
        rig, sharded.notices = Rig(folder, settings, dtype=dtype, loss=loss), notices
        fallbacks = sharded.each(
            "open", rig.loss.portable(), rig.config, ComputeConfig("cpu", dtype, False), MemoryPlan(0, micro, recompute)
        )
        assert (fallbacks[0] is None) == rig.network.fast
        return sharded, rig

    return make


def on_each(sharded, function):
    return ray.get([rank.__ray_call__.remote(function) for rank in sharded.ranks])


def assert_same_weights(sharded, rig, tolerance=1e-5):
    expected = {name: stochastic_round(weight, rig.learner.dtype) for name, weight in rig.learner.weights.tensors()}
    torch.testing.assert_close(dict(sharded.weights.tensors()), expected, atol=tolerance, rtol=0)


def assert_same_step(sharded, rig, samples, step=1):
    assert sharded.learn(samples, step, Interrupt()).metrics == pytest.approx(
        rig.learn(samples, step), rel=1e-4, abs=1e-6
    )
    assert_same_weights(sharded, rig)


def assert_same_moments(sharded, rig, folder):
    """Adam's first update hides the gradient's size, and its moments do not."""
    sharded.save(folder)
    stored = {name: torch.empty_like(tensor) for name, tensor in rig.learner.optimizer.state.items()}
    checkpoints.load_into(stored, folder, checkpoints.OPTIMIZER)
    torch.testing.assert_close(stored, rig.learner.optimizer.state, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize(("preset", "kl"), [*((preset, 0) for preset in PRESETS), ("grpo", 0.1), ("dapo", 0.1)])
def test_two_ranks_make_the_update_of_one(learners_of, tiny, tmp_path, preset, kl):
    """Of 2, 3, 40 and 200 tokens, one rank has three micro-batches and the other has one."""
    settings = FAST | {"algorithm.preset": preset, "algorithm.kl_coef": kl, "batch.minibatches": 1}
    sharded, rig = learners_of(2, tiny, settings | {"optimizer.warmup_steps": 0}, micro=1)
    for step in (1, 2):  # in the second, the policy has left the reference
        assert_same_step(sharded, rig, stale_samples(tiny), step)
    assert_same_moments(sharded, rig, tmp_path)


@pytest.mark.parametrize("loss", [across_sequences, within_sequences])
def test_two_ranks_make_the_update_of_one_with_a_users_loss(learners_of, tiny, tmp_path, loss):
    settings = {"optimizer.lr": 1e-4, "algorithm.entropy_coef": 0.1, "batch.passes": 2}
    sharded, rig = learners_of(2, tiny, settings, micro=1, loss=loss)
    assert_same_step(sharded, rig, with_token_advantages(stale_samples(tiny)))
    assert_same_moments(sharded, rig, tmp_path)


@pytest.mark.parametrize("settings", [FAST, LORA], ids=["full", "lora"])
def test_so_do_they_with_linear_attention_experts_and_images_on_one_rank(learners_of, tmp_path, settings):
    sharded, rig = learners_of(2, save_vision_model(tmp_path, "qwen3_5_moe"), settings | {"optimizer.lr": 1e-5})
    rig.chat = chat_for(rig.config)
    assert_same_step(sharded, rig, samples_of(rig.sample([test_vision.PROMPTS[0], "0123456789" * 3])))
    (tmp_path / "saved").mkdir()
    assert_same_moments(sharded, rig, tmp_path / "saved")


def test_a_users_loss_that_fails_on_one_rank_leaves_them_all_able_to_save(learners_of, tiny, tmp_path):
    @rollwise.needs()
    def fails_on_the_longest(tokens):
        return tokens.logprobs * (1 // (len(tokens.logprobs) != 200))

    sharded, rig = learners_of(2, tiny, micro=1, loss=fails_on_the_longest)
    with pytest.raises(RunError, match="loss raised ZeroDivisionError"):
        sharded.learn(stale_samples(tiny), 1, Interrupt())
    assert_same_weights(sharded, rig, 0)
    assert_same_moments(sharded, rig, tmp_path)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gpt2", "qwen3_moe", "bloom"])
def test_other_architectures_learn_and_save_as_in_one_process(learners_of, model_of, tmp_path, family):
    folder = model_of(family)
    sharded, rig = learners_of(2, folder, {"optimizer.lr": 1e-6, "algorithm.kl_coef": 0.1}, recompute=True)
    assert_same_step(sharded, rig, stale_samples(folder))
    assert_same_moments(sharded, rig, tmp_path)
    for learner, name in ((sharded, "sharded"), (rig.learner, "local")):
        learner.save_model(tmp_path / name, make_tokenizer())
    assert_same_files(tmp_path / "sharded", tmp_path / "local")


def assert_same_files(got, expected):
    assert sorted(file.name for file in got.iterdir()) == sorted(file.name for file in expected.iterdir())
    for file in expected.glob("*.safetensors"):
        torch.testing.assert_close(load_file(got / file.name), load_file(file), atol=1e-5, rtol=0)
    for file in expected.glob("*config.json"):
        assert (got / file.name).read_text() == file.read_text()


@pytest.mark.parametrize(("family", "lora"), [("llama", None), ("llama", True), ("gpt2", None)])
def test_bfloat16_gives_nearly_the_local_gradient(learners_of, model_of, family, lora):
    folder = model_of(family)
    sharded, rig = learners_of(2, folder, FAST | {"model.lora": lora, "algorithm.kl_coef": 0.1}, dtype="bfloat16")
    assert_same_weights(sharded, rig, 0)
    assert sharded.logprobs(samples := stale_samples(folder)[2:3]) == rig.learner.logprobs(samples)
    got, expected = sharded.learn(stale_samples(folder), 1, Interrupt()).metrics, rig.learn(stale_samples(folder))
    for name in ("grad_norm", "update_norm", "entropy"):
        assert got[name] == pytest.approx(expected[name], rel=0.02)
    assert got["kl/reference"] == 0


@pytest.mark.parametrize("settings", [FAST | {"algorithm.kl_coef": 0.1}, LORA])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_one_rank_out_of_memory_makes_all_try_again(learners_of, tiny, settings, where):
    def fail_above_forty_tokens(actor):
        def fail(*_):
            raise torch.OutOfMemoryError

        def before(_, inputs):
            if inputs[0].shape[-2] > 40 and actor.dp_group.rank == 1:
                fail() if where == "forward" else inputs[0].requires_grad and inputs[0].register_hook(fail)

        for network in actor.dp_group.roots:
            network.model.model.layers[1].register_forward_pre_hook(before)

    sharded, rig = learners_of(2, tiny, settings)
    on_each(sharded, fail_above_forty_tokens)
    assert_same_step(sharded, rig, stale_samples(tiny, lengths=(30, 30, 30, 30)))
    assert len(sharded.notices) == 1 and "micro-batches of" in sharded.notices[0]
    with pytest.raises(RunError, match="one episode at a time"):
        sharded.learn(stale_samples(tiny, lengths=(50, 50)), 2, Interrupt())
    assert_same_weights(sharded, rig)


def test_an_interrupt_abandons_the_step_on_every_rank_and_leaves_them_able_to_save(learners_of, tiny, tmp_path):
    class Late:
        """It is raised once the ranks have begun."""

        overdue, checks = False, 0

        def check(self):
            self.checks += 1
            if self.checks > 1:
                raise InterruptedRunError

    sharded, rig = learners_of(2, tiny, micro=1)
    with pytest.raises(InterruptedRunError):
        sharded.learn(stale_samples(tiny) * 2000, 1, Late())
    assert sharded.updates == 0
    assert_same_weights(sharded, rig, 0)
    assert_same_moments(sharded, rig, tmp_path)


@pytest.mark.parametrize("settings", [FAST, LORA])
def test_servers_get_the_files_and_logprobs_of_a_local_learner(learners_of, tiny, tmp_path, settings):
    sharded, rig = learners_of(2, tiny, settings)
    assert_same_step(sharded, rig, samples := stale_samples(tiny))
    for learner, name in ((sharded, "sharded"), (rig.learner, "local")):
        learner.weights.write(tmp_path / name)
    for file in (tmp_path / "local").glob("*.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / "sharded" / file.name), load_file(file), atol=1e-5, rtol=0)
    episodes, distribution = [episode_in(sample) for sample in samples[:3]], Distribution(0.7)
    sharded.save_model(tmp_path / "model", make_tokenizer())
    for got, episode in zip(sharded.weights.logprobs(episodes, distribution), episodes, strict=True):
        assert_close(got, plain_logprobs(plain_model(tmp_path / "model"), episode, 0.7).detach())


def test_a_folder_that_a_rank_cannot_see_is_refused(learners_of, tiny, tmp_path):
    sharded, _ = learners_of(2, tiny)
    sharded.require_shared(tmp_path, writes=True)
    assert not list(tmp_path.iterdir())
    # One path, but another folder for each process.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match=r"Learner 0 cannot see .*run\.dir"):
        patch.chdir(tmp_path)
        sharded.require_shared(type(tmp_path)("/proc/self/cwd"), writes=True)


@pytest.mark.parametrize("settings", [FAST, LORA])
def test_a_checkpoint_goes_on_with_any_number_of_ranks(learners_of, tiny, tmp_path, settings):
    samples, straight = stale_samples(tiny), Rig(tiny, settings)
    for step, size in enumerate([None, 2, 1, 3, None], start=1):
        learner = Rig(tiny, settings).learner if size is None else learners_of(size, tiny, settings)[0]
        if step > 1:
            learner.load_weights(tmp_path / f"step-{step - 1}")
            learner.load_optimizer(tmp_path / f"step-{step - 1}")
        metrics = learner.learn(samples, step, Interrupt()).metrics
        assert metrics == pytest.approx(straight.learn(samples, step), rel=1e-3, abs=1e-6)
        checkpoints.save(tmp_path / f"step-{step}", learner.save, checkpoints.Position(step=step), {})
    torch.testing.assert_close(dict(learner.policy.trained), dict(straight.policy.trained), atol=1e-5, rtol=0)

    checkpoints.verify(tmp_path / "step-4")
    (part := tmp_path / "step-4/optimizer-2-of-3.safetensors").unlink()
    with pytest.raises(InputError, match=re.escape(f"{part} is missing")):
        checkpoints.verify(tmp_path / "step-4")


def test_uneven_shards_are_rounded_as_the_whole_weights_are(learners_of, model_of):
    sharded, rig = learners_of(3, folder := model_of("qwen2"), dtype="bfloat16")
    assert_same_weights(sharded, rig, 0)
    assert sharded.logprobs(samples := stale_samples(folder)[2:3]) == rig.learner.logprobs(samples)


@pytest.mark.parametrize("micro", [1, 30])
@pytest.mark.parametrize("settings", [FAST | {"batch.minibatches": 2, "batch.passes": 2}, LORA])
def test_groups_of_eight_on_three_ranks(learners_of, tiny, micro, settings):
    sharded, rig = learners_of(3, tiny, settings, micro=micro)
    assert_same_step(sharded, rig, stale_samples(tiny, lengths=(5, 9, 7, 3) * 4, size=8))
    assert_same_step(sharded, rig, stale_samples(tiny, lengths=(9,)), step=2)  # two ranks have no work


def test_no_rank_holds_more_than_its_rows_and_each_sends_some_buckets(learners_of, tiny, monkeypatch):
    def held(actor):
        networks, state = actor.dp_group.roots, actor.learner.optimizer.state
        tensors = [*(weight for network in networks for weight in network.model.parameters()), *state.values()]
        return sum(local_shard(tensor).untyped_storage().nbytes() for tensor in tensors)

    sharded, rig = learners_of(3, tiny, FAST | {"algorithm.kl_coef": 0.1})
    assert_same_step(sharded, rig, stale_samples(tiny))
    whole = 4 * sum(weight.nbytes for weight in rig.policy.trained.values())  # with the reference and two moments
    assert all(count < 0.37 * whole for count in on_each(sharded, held))

    on_each(sharded, lambda _: setattr(weight_sync, "BUCKET_BYTES", 8000))
    published = sharded.each("publish")
    assert all(len(own) > 1 and all(isinstance(each, ray.ObjectRef) for each in own.values()) for own in published)
    assert_same_weights(sharded, rig)


def test_a_restarted_sampler_takes_up_conversations_with_the_weights_that_it_had(learners_of, actors_and_handles, tiny):
    (sharded, rig), (handle,) = learners_of(3, tiny), actors_and_handles[1]
    handle.open(rig.config.model, ComputeConfig("cpu", "float32", False), MemoryPlan(2**16, 0, False))
    pool = SamplerPool([handle], rig.config)
    pool.update(sharded.weights, 7)
    sharded.learn(stale_samples(tiny), 1, Interrupt())  # as in an asynchronous run, the learner has moved on

    def finish():
        ended = {}
        while pool.busy:
            ended.update(pool.step())
        return ended

    options, reply = SamplingParams(Distribution(), 200), (5, 6, 7)
    requests = [Request((1, 5, 6), seed, options, is_multi_turn=True) for seed in range(3)]
    for request in requests:
        pool.submit(request)
    first = finish()
    pool.resume(requests[0], reply)
    pool.submit(single := Request((1, 5, 6), 0, options))
    psutil.Process(ray.get(handle.actor.__ray_call__.remote(lambda _: os.getpid()))).kill()
    second = finish()
    pool.resume(requests[1], reply)  # it was between turns, as is the one that is now released
    pool.release(requests[2])
    second |= finish()

    assert handle.restarts == 1 and second[single].token_ids == first[requests[0]].token_ids
    for request in requests[:2]:
        before, episode = first[request].token_ids, second[request]
        assert episode.token_ids[: len(before) + 3] == before + reply and episode.sampled.count(False) == 3
        sampled = torch.tensor(episode.sampled)
        assert_close(torch.tensor(episode.logprobs)[sampled], plain_logprobs(plain_model(tiny), episode)[sampled])
        assert set(episode.versions) == {7}


@pytest.mark.parametrize(("family", "settings"), [("qwen3", FAST), ("lfm2", LORA), (None, FAST), (None, LORA)])
def test_a_sharded_teacher_gives_the_plain_log_probs_after_the_student_has_learnt(
    learners_of, tiny, model_of, family, settings
):
    sharded, rig = learners_of(2, tiny, settings, micro=40)
    folder = model_of(family) if family else tiny
    sharded.load_teacher(ModelSettings(name=folder) if family else None)
    samples = stale_samples(tiny)
    for step in (1, 2):
        sharded.learn(samples, step, Interrupt()), rig.learn(samples, step)
        for sample, values in zip(samples, sharded.teacher_logprobs(samples, lambda: None), strict=True):
            assert_close(values, plain_logprobs(plain_model(folder), episode_in(sample)).detach())
    for own, expected in zip(sharded.logprobs(samples[:1]), rig.learner.logprobs(samples[:1]), strict=True):
        assert_close(own, torch.tensor(expected))
