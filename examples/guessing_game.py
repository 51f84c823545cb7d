"""A game of several turns, which SmolLM2-135M learns on a CPU: python examples/guessing_game.py [key=value ...]

The model has three guesses at one of five numbers, and hears after each whether the secret is higher or lower.
"""

import random
import sys

import rollwise

GUESSES = 3


class Game:
    def reset(self, secret, **_):
        self.secret, self.left, self.won = secret, GUESSES, False

    def on_message(self, text):
        """The reply to the model's turn, or None to end the game."""
        guess = int(text) if text.strip().isdecimal() else None
        self.won, self.left = guess == self.secret, self.left - 1
        if self.won or guess is None or not self.left:
            return None
        return "Higher" if guess < self.secret else "Lower"

    def get_reward(self):
        return float(self.won)


def make_rows(count):
    """Each prompt begins with one game already played, to show the form of an answer."""
    shown = ["Guess: 14, 27, 43, 68, 85", "43", "Higher", "85", "Lower", "68"]
    rng = random.Random(0)
    for _ in range(count):
        numbers = sorted(rng.sample(range(10, 100), 5))
        turns = [*shown, f"Right. Guess: {', '.join(map(str, numbers))}"]
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        yield {"prompt": [{"role": "system", "content": "Guess my number."}, *messages], "secret": rng.choice(numbers)}


if __name__ == "__main__":
    settings = {
        "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "sampling": {"max_new_tokens": 48},
        "optimizer": {"lr": 2e-5},
        "run": {"steps": 15, "eval_every": 15},
    }
    rollwise.train(data=list(make_rows(2000)), environment=Game, config=settings, overrides=sys.argv[1:])
