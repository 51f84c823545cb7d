"""Several turns in TRL, through `rollout_func`.

Its tool loop goes on only after a well-formed tool call, so it cannot play a fixed number of turns. This takes the same
course: one batch a turn from the trainer's own sampler, on token ids, and one sequence an episode for the loss.
"""

import copy
import inspect

import torch

from benchmarks.sides.job import Job

PLACEHOLDER = "\0"
Ids = list[list[int]]


class Rollout:
    def __init__(self, job: Job, keep_cache: bool) -> None:
        self.turns, self.keep_cache = job.turns, keep_cache
        self.replies = {row["prompt"][-1]["content"]: row["replies"] for row in job.rows}

    def __call__(self, prompts: list[list[dict]], trainer) -> dict:
        tokenizer = trainer.processing_class
        sample = KeptCache(trainer) if self.keep_cache else TrainersSampler(trainer)
        prompt_ids = added = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
        completions, masks, logprobs = ([[] for _ in prompts] for _ in range(3))
        for turn in range(self.turns):
            answers, their_logprobs = sample(added)
            last = turn == self.turns - 1  # the model never reads the last reply
            added = [
                [] if last else reply_ids(tokenizer, self.replies[prompt[-1]["content"]][turn], answer)
                for prompt, answer in zip(prompts, answers, strict=True)
            ]
            for row, (answer, reply) in enumerate(zip(answers, added, strict=True)):
                if not answer:  # continuous batching only logs its failures
                    raise RuntimeError("TRL sampled an empty turn")
                completions[row] += answer + reply
                masks[row] += [1] * len(answer) + [0] * len(reply)
                logprobs[row] += their_logprobs[row] + [0.0] * len(reply) if their_logprobs else []
        logprobs = logprobs if their_logprobs else None
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": logprobs, "env_mask": masks}


def reply_ids(tokenizer, reply: str, answer: list[int]) -> list[int]:
    """What the template puts between an answer and the next one."""
    chat = [("user", ""), ("assistant", PLACEHOLDER), ("user", reply)]
    messages = [{"role": role, "content": content} for role, content in chat]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.encode(text.partition(PLACEHOLDER)[2], add_special_tokens=False)
    return ids[1:] if answer[-1:] == ids[:1] == [tokenizer.eos_token_id] else ids


class TrainersSampler:
    """The call that TRL's tool loop makes, in whichever mode the trainer has. It reads the history anew each turn."""

    def __init__(self, trainer) -> None:
        self.generate, self.histories = trainer._generate_single_turn, None
        self.more = {"num_generations": 1} if "num_generations" in inspect.signature(self.generate).parameters else {}

    def __call__(self, added: Ids) -> tuple[Ids, list | None]:
        histories = _joined(self.histories, added) if self.histories else added
        answers, logprobs, *_ = self.generate(histories, None, {}, **self.more)
        self.histories = _joined(histories, answers)
        return answers, logprobs


class KeptCache:
    """`generate`, given its last turn's KV cache, so that it reads each token once. Padding stays, masked."""

    def __init__(self, trainer) -> None:
        self.trainer, self.tokenizer = trainer, trainer.processing_class
        self.ids = self.mask = torch.zeros(0, dtype=torch.long, device=trainer.accelerator.device)
        self.cache, self.config = None, copy.deepcopy(trainer.generation_config)
        self.config.return_dict_in_generate = True

    def __call__(self, added: Ids) -> tuple[Ids, None]:
        from trl.models import unwrap_model_for_generation

        trainer = self.trainer
        new = self.tokenizer.pad({"input_ids": added}, padding_side="left", return_tensors="pt").to(self.ids.device)
        ids, mask = torch.cat([self.ids, new["input_ids"]], 1), torch.cat([self.mask, new["attention_mask"]], 1)
        unwrapping = unwrap_model_for_generation(
            trainer.model_wrapped, trainer.accelerator, generation_kwargs=trainer.generation_kwargs
        )
        with unwrapping as model, torch.no_grad():
            output = model.generate(input_ids=ids, attention_mask=mask, generation_config=self.config, cache=self.cache)
        sampled = output.sequences[:, ids.size(1) :]
        ends = torch.isin(sampled, torch.tensor(self.config.eos_token_id, device=ids.device)).long()
        kept = ends.cumsum(1) == ends  # up to the first end token, and with it
        self.ids, self.mask, self.cache = output.sequences, torch.cat([mask, kept], 1), output.cache
        return [row[keep].tolist() for row, keep in zip(sampled, kept, strict=True)], None


def _joined(starts: Ids, ends: Ids) -> Ids:
    return [start + end for start, end in zip(starts, ends, strict=True)]
