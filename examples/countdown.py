"""The reward of examples/countdown.yaml."""

import re

from arithmetic import value_of


def reaches_target(completions, numbers, target, **_):
    return [float(_solves(*each)) for each in zip(completions, numbers, target, strict=True)]


def _solves(text, numbers, target):
    answers = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    if len(answers) != 1:
        return False
    try:
        return sorted(map(int, re.findall(r"\d+", answers[0]))) == sorted(numbers) and value_of(answers[0]) == target
    except (ValueError, ZeroDivisionError):
        return False
