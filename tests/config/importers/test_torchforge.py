from rollwise.config.loading import load


def convert(tmp_path, text, *overrides):
    (tmp_path / "forge.yaml").write_text(f"off_by_n: 2\nmodel: a/b\ngroup_size: 8\n{text}")
    return load(tmp_path / "forge.yaml", overrides)


def test_a_batch_of_answers_over_all_ranks_becomes_whole_groups(tmp_path):
    loaded = convert(
        tmp_path, "local_batch_size: 4\nreplay_buffer: {batch_size: '${sum:${local_batch_size},2}', dp_size: 3}"
    )
    assert (loaded.config.batch.groups, loaded.config.run.max_staleness) == (3, 2)
    assert "A step of 18 answers is rounded up to whole groups of 8." in loaded.notices


def test_its_rewards_another_reference_and_unknown_sampling_block(tmp_path):
    text = "ref_model: {checkpoint: {initial_load_path: 'hf://c/d'}}\npolicy: {sampling_params: {min_p: 0.1}}"
    keys = [blocker.partition(":")[0] for blocker in convert(tmp_path, text).blockers]
    assert keys == ["ref_model.checkpoint.initial_load_path", "rewards", "policy.sampling_params.min_p"]
    assert convert(tmp_path, "", "reward.functions=math").blockers == []


def test_its_layout_is_advised_and_never_set(tmp_path):
    loaded = convert(tmp_path, "actors: {trainer: {procs: 4}}\nservices: {policy: {procs: 1, num_replicas: 2}}")
    assert any(notice.endswith("cluster.engine=ray cluster.learners=4 cluster.samplers=2") for notice in loaded.notices)
    assert (loaded.config.cluster.engine, loaded.config.sampling.engine) == ("local", "native")
