import json

from benchmarks.ratios import ratio_text, speedups, with_range
from benchmarks.workloads import WORKLOADS


def test_agents_share_a_system_prompt_and_lora_is_short_with_an_adapter(tmp_path):
    (file := tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"question": f"{n} " * 50}) for n in range(99)))
    short, lora, agent = (WORKLOADS[name].job(file, steps=2) for name in ("short", "lora", "agent"))
    assert lora.message() == short.message() | {"lora_rank": 16}
    assert not {"lora_rank", "turns"} & short.message().keys()  # an older commit's side would refuse them
    systems, questions = ({row["prompt"][at]["content"] for row in agent.rows} for at in (0, 1))
    assert (len(systems), len(questions), [len(row["replies"]) for row in agent.rows]) == (1, 4, [4] * 4)


def test_a_ratio_is_the_median_over_pairs_and_not_the_ratio_of_medians():
    def steps(tokens, *seconds):
        return [{"groups": [{"lengths": [tokens]}], "seconds": each} for each in seconds]

    ratios = speedups(steps(20, 1, 2, 4), steps(10, 3, 2, 10))
    assert ratio_text(with_range("speedup", ratios), "speedup") == "5.00 (2.00 to 6.00)"
