import pytest

from rollwise.config.checks import require_model_and_data, require_trainable
from rollwise.config.loading import load
from rollwise.errors import InputError


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("algorithm.loss=reinforce algorithm.correction=none", "algorithm.correction=token"),
        ("algorithm.loss=gspo algorithm.dual_clip=3", "algorithm.dual_clip=null"),
        ("algorithm.preset=rloo algorithm.clip_high=0.5", "algorithm.clip_high=0.28"),
        ("algorithm.correction=none algorithm.correction_min=0.5", "algorithm.correction_min=null"),
        ("reward.overlong.buffer_tokens=64 sampling.max_new_tokens=32", None),
        ("algorithm.correction_min=3", None),
        ("algorithm.correction=token_mask algorithm.correction_max=0.5", None),
        ("batch.minibatches=9", "batch.groups=9"),
        ("batch.max_groups_tried=7", None),
        ("model.device=gpu", None),
        ("model.lora.targets=[]", None),
    ],
)
def test_an_impossible_mix_is_refused_and_the_suggested_fix_works(overrides, fix):
    with pytest.raises(InputError) as error:
        load(None, overrides.split())
    assert overrides.split()[-1].partition("=")[0] in str(error.value)
    if fix:
        assert fix in str(error.value)
        load(None, [*overrides.split(), fix])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("algorithm.kl_coef=0.1 algorithm.kl_estimator=k1", "gradient of zero"),
        ("algorithm.kl_estimator=k2", "no effect while algorithm.kl_coef is 0"),
        ("algorithm.clip_high=0.5", "nothing is clipped"),
        ("batch.filter=none batch.min_std=0.1", "batch.min_std has no effect"),
        ("optimizer.lr=0", "will not change"),
        ("optimizer.warmup_steps=101", "never reaches"),
        ("eval.temperature=0 eval.samples=2", "will be the same"),
        ("sampling.stop=\\n", "new line"),
    ],
)
def test_a_harmless_oddity_is_a_notice(overrides, words):
    [notice] = load(None, overrides.split()).notices
    assert words in notice


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("sampling.group_size=1", "comparing it with others"),
        ("sampling.top_k=1", "the same"),
        ("data.train=null", "No data"),
    ],
)
def test_what_only_training_needs(override, reason):
    ready = {"model.name": "m", "data": {"train": "a.csv", "eval": "b.csv"}}
    require_trainable(load(ready).config)
    config = load(ready, [override]).config
    require_model_and_data(config)
    with pytest.raises(InputError, match=reason):
        require_trainable(config)


@pytest.mark.parametrize("require", [require_trainable, require_model_and_data])
def test_a_missing_model_and_data_are_named_together(require):
    with pytest.raises(InputError, match=r"(?s)model\.name=.*data\.train="):
        require(load().config)
