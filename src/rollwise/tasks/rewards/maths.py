"""Whether a response's final answer equals a reference answer."""

import re

from rollwise.tasks.rewards.extraction import marked_value, without_thinking
from rollwise.tasks.rewards.plain_numbers import read_number, tidy, written_alike
from rollwise.tasks.rewards.sentences import MAX_CHARS, has_prose, last_statement

COMPARISON_LIMIT_S = 2.0
_NEEDS_ALGEBRA = re.compile(r"\\(?!times|cdot|div)[a-zA-Z]|[\^√]|[\d)]!|sqrt")
_SEVERAL = re.compile(r",(?!\d{3})|;|\b(?:or|and)\b|\d \d(?!\d\d|\d*/)")


def math_score(response: str, answer: str | float) -> float:
    """1.0 if the response's final answer equals `answer`, and 0.0 if not.

    `answer` is a number, an expression, or a worked solution that marks its result. The rules are in docs/rewards.md.
    """
    pair = final_answers(response, answer)
    verdict = compare_plainly(*pair)
    if verdict is None:
        from rollwise.tasks.rewards.algebra import compare_algebraically

        verdict, _ = compare_algebraically(*pair, COMPARISON_LIMIT_S)
    return float(bool(verdict))


def final_answers(response: str, answer: object, question: str = "") -> tuple[str, str]:
    """The response's final answer, or nothing, and the reference's."""
    reference = "" if answer is None else f"{answer:.15g}" if isinstance(answer, float) else str(answer).strip()
    said = without_thinking(response)
    given = marked_value(said)
    if given is None:
        is_a_word = len(said) <= MAX_CHARS and not re.search(r"[\d\\$]", said)
        given = said if is_a_word else last_statement(said, question)
    return given or "", marked_value(reference) or reference


def compare_plainly(given: str, reference: str) -> bool | None:
    """None where it takes algebra to tell."""
    if not tidy(given) or not tidy(reference) or max(len(given), len(reference)) > MAX_CHARS:
        return False
    if written_alike(given, reference):
        return True
    given, reference = tidy(given), tidy(reference)
    if not re.search(r"[\d\\]", given + reference) and (has_prose(reference) or (has_prose(given) and " " in given)):
        return given.casefold() == reference.casefold()
    expected = read_number(reference)
    if expected is None:
        return None
    _, *results = re.split(r"=|≈|\\approx", given) if not re.search(r"[<>!]=", given) else [given]
    if any(_SEVERAL.search(result) for result in results[:-1]):
        return False
    result = results[-1] if results else given
    if number := read_number(result):
        return number.equals(expected)
    # A sum or product left undone is not a number: it may be the question itself.
    return None if _NEEDS_ALGEBRA.search(result) and not _SEVERAL.search(result) else False
