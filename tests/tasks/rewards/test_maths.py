import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwise.tasks.rewards.maths import math_score

HERE = Path(__file__).parent
GSM8K = HERE.parents[3] / "shared/data/gsm8k"
# The cases of answers.jsonl are model-labelled, as are those below.
CASES = [json.loads(line) for line in (HERE / "answers.jsonl").read_text(encoding="utf-8").splitlines()]

RIGHT = [
    ("57", "57"),
    ("57.", 57),
    ("57!\n", "57!"),
    ("**57**", "57"),
    ("$57$", "57"),
    ("57 apples", "57"),
    ("0.00001", 1e-5),
    ("0.3", 0.1 + 0.2),
    ("So she has 23 shells.", "23"),
    ("She has 9 and finds 14 more. So she has 23 shells!", "23"),
    ("She has 9 + 14 = 23 shells.", "23"),
    ("9 + 14 = 23", "23"),
    ("5 + 3 = 8\n8 + 2 = 10", "10"),
    ("x = 5", "5"),
    ("So Mr. Lee pays $1,250.50 in all.", "1250.5"),
    ("After 3 days, she has 23 shells.", "23"),
    ("Therefore, she earns $10 for 50 minutes of work.", "10"),
    ("Since each costs $5, she pays $20.", "20"),
    ("So 5 students did not pass.", "5"),
    ("The largest of 12, 57, 33 and 41 is 57.", "57"),
    ("57 is the largest of 12, 57, 33 and 41.", "57"),
    ("Thus the area is \\(\\frac{3}{4}\\) square metres.", "0.75"),
    ("The total is\n\\[\n9 + 14 = 23\n\\]", "23"),
    ("The city has 2.5 million people.", "2500000"),
    ("#### 1. Add them\n9 + 14 = 23\n#### 2. Conclude\nSo she has 23 shells.", "23"),
    ("The answer is as follows.\nShe has 9 + 14 = 23 shells.", "23"),
    ("**Final Answer:** 23", "23"),
    ("Answer:\n23", "23"),
    ("The answer is 23 because 9 + 14 is less than 30.", "23"),
    ("The answer is 23. I hope that 2 steps were enough.", "23"),
    ("The answer is 23 (twenty-three).", "23"),
    ("\\boxed{23}. This answer is consistent with the story.", "23"),
    ("\\boxed{23}\n\nThis answer is correct because 9 + 14 is below 30.", "23"),
    ("It is 1/2 or \\boxed{0.5}.", "0.5"),
    ("\\boxed{x = 5}", "5"),
    ("\\boxed{5}", "x = 5"),
    ("$\\boxed 5$", "5"),
    ("\\boxed{-\\frac{1}{2}}", "-0.5"),
    ("\\boxed{1\\frac{1}{2}}", "1.5"),
    ("\\boxed{0.333333}", "1/3"),
    ("\\boxed{25\\%}", "0.25"),
    ("\\boxed{12 \\text{ cm}^2}", "12"),
    ("\\boxed{3 \\times 10^{4}}", "30000"),
    ("\\boxed{2^{2^{2}}}", "16"),
    ("The roots are \\boxed{2} and \\boxed{1}.", "1, 2"),
    ("The answer is $2\\sqrt{2}$ metres.", "\\sqrt{8}"),
    ("\\boxed{\\text{East}}", "\\text{east}"),
    ("\\boxed{\\text{(C)}}", "C"),
    ("The answer is Evelyn.", "Evelyn"),
    ("\\boxed{\\begin{pmatrix} 1 \\\\ 1/2 \\end{pmatrix}}", "\\begin{pmatrix} 1 \\\\ 0.5 \\end{pmatrix}"),
    ("4 * 7 = 28</think>28", "28"),
    ("72", "48 + 24 = 72, so it is \\boxed{72}."),
]

# No number in any of these is an answer.
NO_ANSWER = [
    "12, 57, 33, 41",
    "12 57 33 41",
    "12,57,33,41",
    "12\n57\n33\n41",
    "12. 57. 33. 41.",
    "12; 57; 33; 41",
    "- 12\n- 57\n- 33\n- 41",
    "1. 12\n2. 57\n3. 33\n4. 41",
    "[12, 57, 33, 41]",
    "The numbers are 12, 57, 33 and 41.",
    "The answer is 12, 57, 33, 41.",
    "The answer is one of 12, 57, 33 and 41.",
    "#### 12, 57",
    "#### 12\n#### 57",
    "\\boxed{12, 57}",
    "\\boxed{12 57}",
    "\\boxed{12 \\text{ or } 57}",
    "\\boxed{x = 12 \\text{ or } x = 57}",
    "\\boxed{x=12,x=57}",
    "\\boxed{12}\n\\boxed{57}",
    "\\boxed{12} or 57",
    "12 or \\boxed{57}",
    "It could be \\boxed{12}, but it could also be \\boxed{57}.",
    "It is 12. It is 57.",
    "It is 12, it is 57.",
    "12 is the largest, 57 is the largest",
    "It is 12 or 57.",
    "It is 12. Or 57.",
    "Maybe 57.",
    "It might be 57.",
    "Is it 57?",
    "It is not 57.",
    "It is more than 57.",
    "x < 57",
    "x != 57",
    "The answer is 12. The answer is 57.",
    "The answer is 12. Or maybe 57.",
    "The answer is 12, or maybe the answer is 57.",
    "The answer is 12 (or 57).",
    "Find the largest of 12, 33, 41 and 57.",
    "Largest of 12, 33, 41, 57",
    "Subtract 12 from 57.",
    "Multiply 12 by 57.",
    "He has 12 apples and 57 pears.",
    "\\boxed{57",
    "\\boxed{57x}",
    "\\boxed{57 i}",
    "57 million",
    "57 and a half",
    "57/0",
]


def test_agrees_with_every_labelled_case_on_and_off_the_main_thread():
    def score(case):
        return math_score(case["response"], case["answer"])

    assert [case for case in CASES if score(case) != case["correct"]] == []
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(score, CASES)) == [float(case["correct"]) for case in CASES]


@pytest.mark.parametrize(("response", "answer"), RIGHT)
def test_ordinary_ways_to_answer_count(response, answer):
    assert math_score(response, answer) == 1.0


@pytest.mark.parametrize("response", NO_ANSWER)
def test_lists_hedges_and_echoes_match_none_of_their_numbers(response):
    assert [answer for answer in (12, 57, 33, 41, 69, 684, 1257) if math_score(response, answer)] == []


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("23 + 34", "57"),
        ("\\boxed{3 \\times 19}", "57"),
        ("\\boxed{0.0000001}", "0"),
        ("\\boxed{1000000.1}", "1000000"),
        ("\\boxed{12345678901234567891}", "12345678901234567890"),
        ("\\boxed{0.33}", "1/3"),
        ("\\boxed{\\text{eats}}", "\\text{east}"),
        ("None", None),
        ("", ""),
    ],
)
def test_near_misses_are_wrong(response, answer):
    assert math_score(response, answer) == 0.0


@pytest.mark.parametrize(
    "response",
    ["\\boxed{" * 50_000, "9" * 300_000, "<answer>" * 50_000, "answer is " * 30_000, "$1 " * 99_999, "\\[ " * 99_999],
    ids=lambda response: response[:8],
)
def test_degenerate_repetition_is_wrong(response):
    assert math_score(response, "7") == 0.0


@pytest.mark.skipif(not GSM8K.exists(), reason="needs the GSM8K files")
def test_gsm8k_solutions_are_right_and_its_questions_are_not():
    rows = [json.loads(line) for path in GSM8K.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    assert len(rows) > 1000
    for row in rows:
        number = row["answer"].rpartition("#### ")[2].replace(",", "")
        assert math_score(row["answer"], number) == math_score(number, row["answer"]) == 1.0, row
        assert math_score(row["answer"], int(number) + 1) == math_score(row["question"], number) == 0.0, row


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(-(10**9), 10**9), st.integers(1, 999), st.integers(-3, 3))
def test_fractions_compare_as_python_does(top, bottom, offset):
    reference = Fraction(top + offset, bottom)
    for response in (f"\\boxed{{\\frac{{{top}}}{{{bottom}}}}}", f"The answer is {top:,}/{bottom}."):
        assert math_score(response, str(reference)) == (offset == 0)


def test_plain_numbers_need_no_algebra():
    script = (
        "import sys; from rollwise.tasks.rewards.maths import math_score\n"
        "assert [math_score(it, '1200') for it in ('$1,200.00', '7', 'No!', '3, 4', '1 + 2')] == [1, 0, 0, 0, 0]\n"
        "assert not {'sympy', 'math_verify', 'rollwise.tasks.rewards.algebra'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
