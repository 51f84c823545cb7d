"""A program that gives bad input to every command and public function, and fails if torch is imported for any.

Its argument is a finished run of `tests.runs.write_task`. It writes to the working directory.
"""

import fcntl
import json
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import rollwise
from rollwise.cli.main import app

FILES = {
    "good.jsonl": "".join(json.dumps({"prompt": f"{n}?", "answer": str(n)}) + "\n" for n in range(20)),
    "blank.jsonl": '{"prompt": "1?", "answer": "1"}\n{"prompt": "", "answer": "1"}\n',
    "broken.jsonl": '{"prompt": "1?", "answer": "1"}\n{"prompt": \n',
    "unanswered.jsonl": '{"prompt": "1?", "answer": "1"}\n{"prompt": "2?", "answer": null}\n',
    "own.py": "def reward(completions, absent): ...\ndef agent(absent): ...\n",
}
GOOD = ["model.name=org/model", "data.train=good.jsonl", "reward.functions=exact"]
# Settings, and words of their refusal.
OF_DATA_AND_REWARDS = {
    "optimizer.learning_rat=1": "optimizer.lr",
    "model.quantization=nf4": "needs an adapter",
    "data.train=absent.jsonl": "absent.jsonl",
    "data.train=broken.jsonl": "line 2",
    "data.train=blank.jsonl": "line 2",
    "data.prompt_column=absent": "lacks",
    "reward.functions=absent.py:f": "cannot read absent.py",
    "reward.functions=own.py:reward": "absent",
}
WITH_A_MODEL = {
    "data.train=unanswered.jsonl data.eval=unanswered.jsonl": "has no answer",
    "reward.functions=choice": "which the reward choice cannot read",
    "environment.agent=absent.py:f": "cannot read absent.py",
    "environment.agent=own.py:agent": "needs absent",
    "environment.tools=absent.py:f": "cannot read absent.py",
    "data.chat_template=absent.jinja": "nor a readable file",
    "model.name=./absent": "there is no folder",
}
OF_LEARNING = {
    "algorithm.loss=absent.py:f": "cannot read absent.py",
    "run.callbacks=absent.py:f": "cannot read absent.py",
}
OF_TRAINING = {
    "run.dir=busy": "Another process",
    "run.dir=.": "choose another run.dir",
    "model.train_vision=true": "no training prompt has an image",
    "algorithm.preset=distill teacher.name=./absent": "teacher.name: there is no folder",
    "algorithm.preset=distill teacher.name=self teacher.prompt_template=Hint:{absent}": "absent",
}
OF_COMMANDS = {
    "train run/config.yaml run.dir=run run.seed=7": "cannot go on with",
    "train run/config.yaml run.dir=run data.train=good.jsonl": "not those that",
    "eval run --step 99": "no checkpoint at step 99",
    "eval run model.lora=true": "does not fit",
    "eval run --out answers.txt": "must end in",
    "eval model.name=org/model data.eval=good.jsonl reward.functions=[]": "nothing to measure",
    "probe model.name=org/model data.train=good.jsonl --seconds 0": "--seconds",
    "serve ./absent --port 0": "there is no folder",
    "serve run optimizer.lr=1 --port 0": "no effect on serving",
    "serve run --step 99 --port 0": "no checkpoint at step 99",
    "serve run data.chat_template=absent.jinja --port 0": "nor a readable file",
    "export absent out": "absent",
    "export run good.jsonl": "not an empty folder",
    "export run out --adapter": "has no adapter",
    "export run out --push a/b/c": "USER/NAME",
}


def command(*words):
    return app(list(words), standalone_mode=False)


def cases() -> Iterator[tuple[partial, str | None]]:
    """Calls, and words of their refusal. With None, the call succeeds."""
    for words in ("--help", "train --help", "config quickstart", "doctor run", "report run", "show run"):
        yield partial(command, *words.split()), None
    for name, function, bad in (
        ("audit", rollwise.audit, OF_DATA_AND_REWARDS),
        ("eval", rollwise.evaluate, OF_DATA_AND_REWARDS | WITH_A_MODEL),
        ("probe", rollwise.probe, OF_DATA_AND_REWARDS | WITH_A_MODEL | OF_LEARNING),
        ("train", rollwise.train, OF_DATA_AND_REWARDS | WITH_A_MODEL | OF_LEARNING | OF_TRAINING),
    ):
        for settings, words in bad.items():
            yield partial(command, name, *GOOD, *settings.split()), words
            yield partial(function, overrides=[*GOOD, *settings.split()]), words
    for line, words in OF_COMMANDS.items():
        yield partial(command, *line.split()), words


def problem_of(call: partial, words: str | None) -> str | None:
    refusal = None
    try:
        call()
    except rollwise.InputError as error:
        refusal = str(error)
    if imported := {"torch", "transformers"} & sys.modules.keys():
        return f"imported {sorted(imported)}"
    as_expected = refusal is None if words is None else words in (refusal or "")
    return None if as_expected else f"gave {refusal!r}, and not {words!r}"


def main(run: str) -> None:
    shutil.copytree(run, "run")
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("busy").mkdir()
    with Path("busy/.rollwise-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for call, words in cases():
            if problem := problem_of(call, words):
                sys.exit(f"{call} {problem}")


if __name__ == "__main__":
    main(sys.argv[1])
