"""The race's table, and how many times sooner rollwise arrived."""

from statistics import fmean


def verdict(runs: dict[str, dict[str, dict]]) -> str:
    """`runs` is by side and then by seed. Only seeds that both sides have run are compared."""
    lines = ["| | seed | steps | seconds | score | the machine's GFLOP/s |", "|---|---|---|---|---|---|"]
    for side, by_seed in runs.items():
        for seed, run in by_seed.items():
            over, scores = "" if run["reached"] else "over ", run["scores"]
            lines.append(
                f"| {side} | {seed} | {over}{len(scores) - 1} | {over}{run['seconds']:.0f} "
                f"| {scores[0]:.2f} to {scores[-1]:.2f} | {_flops(run) / 1e9:.0f} |"
            )
    if seeds := sorted(runs["rollwise"].keys() & runs["trl"].keys(), key=int):
        ours, theirs = ([runs[side][seed] for seed in seeds] for side in ("rollwise", "trl"))
        lines += ["", f"Over seeds {', '.join(seeds)}: {_comparison(ours, theirs)}"]
        lines += [f"The peer was {peer}." for peer in sorted({run["peer"] for run in theirs if "peer" in run})]
        if not all(run.get("took_turns") for run in ours + theirs):
            lines.append("The sides did not take turns in one run, so the machine's drift is in the ratio.")
    return "\n".join(lines)


def _comparison(ours: list[dict], theirs: list[dict]) -> str:
    arrived = tuple(all(run["reached"] for run in side) for side in (ours, theirs))
    if not any(arrived):
        return "each side missed the target in some run, so there is no ratio."
    bound = {(True, True): "", (True, False): "at least ", (False, True): "at most "}[arrived]
    plain = fmean(run["seconds"] for run in theirs) / fmean(run["seconds"] for run in ours)
    level = fmean(run["seconds"] * _flops(run) for run in theirs) / fmean(run["seconds"] * _flops(run) for run in ours)
    by_seed = [their["seconds"] / our["seconds"] for our, their in zip(ours, theirs, strict=True)]
    return (
        f"rollwise is {bound}{plain:.1f} times sooner, or {level:.1f} at equal matmul rates. "
        f"By seed, the ratio is from {min(by_seed):.1f} to {max(by_seed):.1f}."
    )


def _flops(run: dict) -> float:
    return max(run["machine"]["matmul"].values())
