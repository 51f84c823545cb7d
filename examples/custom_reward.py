"""Your own data and your own reward, from Python: python examples/custom_reward.py [key=value ...]"""

import sys

import rollwise

ANIMALS = ["cat", "dog", "owl", "fox", "bee", "whale", "horse", "frog", "goat", "crab", "swan", "wolf"]
rows = [
    {"prompt": f"Write a sentence about a {first} and a {second}.", "words": [first, second]}
    for first in ANIMALS
    for second in ANIMALS
    if first != second
]


def mentions(completions, words, **_):
    """Each column of the data comes as a list, with one entry for each completion."""
    return [sum(word in text.lower() for word in wanted) / 2 for text, wanted in zip(completions, words, strict=True)]


def brief(completions, **_):
    return [float(len(text) < 80) for text in completions]


result = rollwise.train(
    data=rows,
    # As shaping, brevity moves the advantages, but cannot make a group of equally wrong answers worth training on.
    rewards=[mentions, {"name": brief, "weight": 0.2, "shaping": True}],
    config={
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "sampling": {"max_new_tokens": 64},
        "optimizer": {"lr": 1e-5},
        "run": {"steps": 20, "eval_every": 10},
    },
    overrides=sys.argv[1:],
)
print(result.model_dir)
