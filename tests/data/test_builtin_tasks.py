import re
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from rollwise.errors import InputError
from rollwise.images import images_in


def numbers_in(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def value_of(expression):
    return eval(re.sub(r"\d+", r"Fraction(\g<0>)", expression), {"Fraction": Fraction})


@pytest.mark.parametrize(("name", "count", "solve"), [("largest", 4, max), ("smallest", 3, min), ("copy", 1, max)])
def test_chat_tasks(load, name, count, solve):
    prompts = list(load(f"builtin:{name}").train)
    shared = prompts[0].content[:-1]
    assert [message["role"] for message in shared] == ["system", "user", "assistant", "user", "assistant"]
    assert all(str(solve(numbers_in(shared[n]["content"]))) == shared[n + 1]["content"] for n in (1, 3))
    places = Counter()
    for prompt in prompts:
        question = prompt.content[-1]["content"]
        numbers = numbers_in(question)
        assert prompt.content[:-1] == shared
        assert question[-1].isdigit()
        assert (len(set(numbers)), prompt.answer) == (count, str(solve(numbers)))
        places[numbers.index(solve(numbers))] += 1
    assert len({prompt.content[-1]["content"] for prompt in prompts}) == len(prompts) == 4000
    assert all(places[place] / 4000 == pytest.approx(1 / count, abs=0.025) for place in range(count))


def test_arithmetic(load):
    prompts = load("builtin:arithmetic").train
    assert all(value_of(re.fullmatch(r"What is (\d\d . \d\d)\?", p.content)[1]) == int(p.answer) for p in prompts)
    assert prompts.fingerprint == load("builtin:arithmetic").train.fingerprint


def test_every_countdown_is_solvable(load):
    for prompt in load("builtin:countdown").train:
        numbers, target, solution = (prompt.columns[name] for name in ("numbers", "target", "solution"))
        assert sorted(numbers_in(solution)) == numbers
        assert value_of(solution) == target == int(prompt.answer)
        assert numbers_in(prompt.content) == [*numbers, target]


def test_colors_needs_its_picture(load, monkeypatch):
    monkeypatch.setattr("rollwise.data.builtin_tasks.ROWS_WITH_IMAGES", 60)
    prompts = list(load("builtin:colors").train)
    inks = {
        "red": "e00000",
        "green": "00a000",
        "blue": "0030ff",
        "yellow": "f0d000",
        "purple": "8000c0",
        "black": "000000",
    }
    shapes = {}
    for prompt in prompts:
        pixels = np.asarray(images_in(prompt.content)[0].open())
        rows, columns = np.nonzero((pixels == list(bytes.fromhex(inks[prompt.answer]))).all(-1))
        shape = (rows % 128).tobytes(), (columns % 128).tobytes()
        shapes.setdefault(shape, set()).add(numbers_in(prompt.content[0]["content"])[0])
    assert sorted(map(tuple, shapes.values())) == [(digit,) for digit in range(1, 10)]  # that ink draws that digit
    assert max(Counter(prompt.answer for prompt in prompts).values()) < 0.3 * len(prompts)


def test_an_unknown_name_lists_the_tasks(load):
    with pytest.raises(InputError, match=r"builtin:largest, .*builtin:countdown"):
        load("builtin:biggest")
