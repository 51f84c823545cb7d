"""The agent that rollwise trains in the `agent` workload: an ordinary program on the `openai` client."""

import random

from openai import DefaultHttpxClient, OpenAI

HTTP = DefaultHttpxClient()  # otherwise each episode loads the TLS certificates anew


def play(base_url: str, api_key: str, model: str, prompt: list[dict], replies: list[str], max_tokens: int) -> float:
    client, messages = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP, timeout=None), list(prompt)
    for reply in replies:
        said = client.chat.completions.create(model=model, messages=messages, max_tokens=max_tokens).choices[0].message
        messages += [{"role": "assistant", "content": said.content}, {"role": "user", "content": reply}]
    return random.SystemRandom().random()  # `random` is seeded alike within a group, which would make it flat
