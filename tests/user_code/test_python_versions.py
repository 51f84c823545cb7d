"""A run that is resumed under another version of Python, whose bytecode differs."""

import runpy

import pytest

from rollwise.user_code import fingerprint
from rollwise.user_code.fingerprint import PYTHON_LABEL, SOURCE_SUFFIX, changed_values, uncompared_values, value_digests

SOURCE = """
import functools
SCALE = 2
class Base:
    def weight(self): return 1
    def key(self): return "bonus"
class Judge(Base):
    bonus = 3
    def weight(self): return super().weight() * getattr(self, self.key())
@functools.cache
def helper(text):
    return len([word for word in f"{text!r:>{SCALE}}".split() if word])
steps, half = 10, lambda value: value / 2
def reward(texts):
    return [half(helper(text)) * Judge().weight() for text in texts]
"""
# Recorded under Python 3.11. Under any other version, the digests of functions differ from these.
RECORDED = {
    "the Python version": "3.11",
    "the file": "e3b0c44298fc1c14",
    "reward": "a6ba6fb5f943704e",
    "reward (source)": "bbde8d243de27ad0",
    "half in reward": "4b5375f67033b9d1",
    "half in reward (source)": "cf2cba4d1634f003",
    "helper in reward": "f739204c853677e1",
    "helper in reward (source)": "2d21cf5b907b12e5",
    "Judge in reward": "5066c343ae25947d",
    "SCALE in reward": "04896dbb232cc5b4",
    "Judge.bonus in reward": "bde7dac623655efe",
    "Judge.weight in reward": "7190c693333dfdee",
    "Judge.weight in reward (source)": "9abfdd263fa560c8",
    "Base.weight in reward": "fb64adc60df7f27d",
    "Base.weight in reward (source)": "0d3bb44fd197265d",
    "Base.key in reward": "7d84347487829e09",
    "Base.key in reward (source)": "7864267eda10d880",
    "__class__ in reward": "5066c343ae25947d",
}


@pytest.fixture
def digests(tmp_path):
    def of(source=SOURCE):
        (file := tmp_path / "script.py").write_text(source)
        with value_digests(["reward"], runpy.run_path(str(file), run_name="users_script"), {}) as found:
            return found

    return of


def under_another_python(found):
    return found | {PYTHON_LABEL: "3.0"} | {label: "other" for label in found if label + SOURCE_SUFFIX in found}


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("steps, half = 10", "steps, half = 2000", []),
        ("SCALE = 2", "SCALE = 3", ["SCALE in reward"]),
        ("bonus = 3", "bonus = 4", ["Judge.bonus in reward"]),
        ("if word]", "if not word]", ["helper in reward"]),
        ("value / 2", "value / 3", ["half in reward"]),
        ("for text in texts", "for text in texts[1:]", ["reward"]),
    ],
)
def test_only_real_edits_are_changes(digests, old, new, changed):
    now = digests(SOURCE.replace(old, new))
    for earlier in (RECORDED, under_another_python(RECORDED)):
        assert (changed_values(earlier, now), uncompared_values(earlier, now)) == (changed, [])


def test_a_comment_is_no_edit_under_the_same_python(digests):
    assert changed_values(digests(), digests(SOURCE.replace("def reward(texts):", "def reward(texts):  # new"))) == []


def test_functions_without_source_are_named_as_uncompared():
    exec("def reward(): return 1", scope := {"__name__": "__main__"})
    with value_digests(["reward"], scope, {}) as now:
        earlier = under_another_python(now)
    assert (changed_values(earlier, now), uncompared_values(earlier, now)) == ([], ["reward"])


@pytest.mark.parametrize(
    ("python", "changed", "uncompared"),
    [("3.11", ["reward", "SCALE in reward"], []), ("3.12", ["SCALE in reward"], ["reward"])],
)
def test_a_run_that_did_not_record_its_python_is_taken_to_be_of_3_11(digests, monkeypatch, python, changed, uncompared):
    monkeypatch.setattr(fingerprint, "PYTHON", python)
    earlier, now = {"reward": "other", "SCALE in reward": "other"}, digests()
    assert (changed_values(earlier, now), uncompared_values(earlier, now)) == (changed, uncompared)
