"""Built-in tasks. They are generated from a fixed seed, so they need no download."""

import io
import random
from collections.abc import Callable, Sequence
from typing import Any

from rollwise.errors import InputError
from rollwise.extras import install_advice

PREFIX = "builtin:"
ROWS, ROWS_WITH_IMAGES = 4000, 1000
_COLORS = {
    "red": "#e00000",
    "green": "#00a000",
    "blue": "#0030ff",
    "yellow": "#f0d000",
    "purple": "#8000c0",
    "black": "#000000",
}
_TWO_DIGITS = range(10, 100)

Row = dict[str, Any]


def _chat(question: str, examples: Sequence[Sequence[int]], numbers: Sequence[int], solve: Callable[..., int]) -> Row:
    """A few-shot chat. The row's numbers come last, so every row shares the prefix before them."""
    messages = [{"role": "system", "content": "Answer with the number only."}]
    for shown in (*examples, numbers):
        messages.append({"role": "user", "content": f"{question} {', '.join(map(str, shown))}"})
        messages.append({"role": "assistant", "content": str(solve(shown))})
    return {"prompt": messages[:-1], "answer": messages[-1]["content"]}


def _largest(rng: random.Random) -> Row:
    return _chat("Which is the largest?", [(23, 81, 47, 15), (52, 19, 36, 74)], rng.sample(_TWO_DIGITS, 4), max)


def _smallest(rng: random.Random) -> Row:
    return _chat("Which is the smallest?", [(64, 27, 83), (58, 91, 35)], rng.sample(_TWO_DIGITS, 3), min)


def _copy(rng: random.Random) -> Row:
    return _chat("Repeat this number:", [(4172,), (8305,)], [rng.randrange(1000, 10000)], max)


def _arithmetic(rng: random.Random) -> Row:
    first, second, sign = rng.choice(_TWO_DIGITS), rng.choice(_TWO_DIGITS), rng.choice("+-")
    if sign == "-" and first < second:
        first, second = second, first
    answer = first + second if sign == "+" else first - second
    return {"prompt": f"What is {first} {sign} {second}?", "answer": str(answer)}


def _countdown(rng: random.Random) -> Row:
    """The target is the value of a random expression, so a solution exists."""
    while True:
        numbers = rng.sample(range(1, 50), rng.choice((3, 4)))
        target, solution = numbers[0], str(numbers[0])
        for step, number in enumerate(numbers[1:]):
            results = {"+": target + number, "-": target - number, "*": target * number}
            if target % number == 0:
                results["/"] = target // number
            sign = rng.choice(list(results))
            target, solution = results[sign], f"({solution}) {sign} {number}" if step else f"{solution} {sign} {number}"
        if 10 <= target <= 100:
            break
    numbers.sort()
    prompt = (
        "Write an expression that makes the target from the numbers. Use each number once, with + - * / and brackets. "
        f"Put it between <answer> and </answer>.\nNumbers: {', '.join(map(str, numbers))}\nTarget: {target}"
    )
    return {"prompt": prompt, "answer": str(target), "numbers": numbers, "target": target, "solution": solution}


def _colors(rng: random.Random) -> Row:
    """Four digits in four colours. The question says nothing of the answer."""
    try:
        from PIL import Image, ImageDraw, ImageFont
    except ImportError:
        raise InputError(f"{PREFIX}colors draws pictures, which needs Pillow. {install_advice('vision')}") from None
    digits, colors, asked = rng.sample("123456789", 4), rng.sample(list(_COLORS), 4), rng.randrange(4)
    picture, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(90)
    for place, digit, color in zip(((64, 64), (192, 64), (64, 192), (192, 192)), digits, colors, strict=True):
        draw.text(place, digit, fill=_COLORS[color], font=font, anchor="mm")
    picture.save(file, "PNG", compress_level=1)
    return {"prompt": f"What color is the number {digits[asked]}?", "image": file.getvalue(), "answer": colors[asked]}


def _seed(rng: random.Random) -> Row:
    """For `environment.openenv`, whose server makes the task."""
    return {"prompt": "Act in this environment.", "seed": rng.randrange(2**31)}


TASKS: dict[str, Callable[[random.Random], Row]] = {
    "largest": _largest,
    "smallest": _smallest,
    "arithmetic": _arithmetic,
    "copy": _copy,
    "countdown": _countdown,
    "colors": _colors,
    "seeds": _seed,
}


def generate(name: str) -> list[Row]:
    if name not in TASKS:
        raise InputError(f"There is no task {PREFIX + name!r}. Use {', '.join(PREFIX + task for task in TASKS)}.")
    rng = random.Random(name)
    rows: dict[str | bytes, Row] = {}
    while len(rows) < (ROWS_WITH_IMAGES if name == "colors" else ROWS):
        row = TASKS[name](rng)
        rows.setdefault(row.get("image") or str(row.get("seed", row["prompt"])), row)
    return list(rows.values())
