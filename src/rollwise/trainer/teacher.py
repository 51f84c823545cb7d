"""Opens a run's teacher as far as that needs no weights, so that one which cannot teach is refused early."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from rollwise.chat.template import Chat
from rollwise.config.schema import SELF, Config, ModelSettings
from rollwise.data.prompts import PromptSet
from rollwise.data.teacher_prompts import TeacherPrompts, teacher_prompts
from rollwise.data.validation import BYTES_PER_MESSAGE
from rollwise.errors import InputError
from rollwise.learner.protocol import Learner
from rollwise.models import loading
from rollwise.models.shape import ModelShape
from rollwise.models.sources import resolved
from rollwise.rollout.distillation import Distiller
from rollwise.samplers.vllm.teacher import VllmTeacher
from rollwise.trainer.prompt_lengths import LARGEST_MEASURED, context_of, image_bounds

Notify = Callable[[str], None]


@dataclass(frozen=True)
class TeacherSetup:
    """With neither `model` nor `server`, the teacher is the starting model."""

    model: ModelSettings | None
    shape: ModelShape | None  # of `model`
    server: VllmTeacher | None
    prompts: TeacherPrompts | None
    context: int | None
    longest: int  # the most tokens that its prompt and the student's answer can have

    def load(self, learner: Learner) -> None:
        """Call it before the learner loads a checkpoint."""
        if self.server is None:
            with _named_as_teacher():
                learner.load_teacher(self.model)

    def distiller(self, learner: Learner, chat: Chat, coef: float) -> Distiller:
        logprobs = self.server.logprobs if self.server else learner.teacher_logprobs
        return Distiller(logprobs, coef, chat, self.prompts, self.context)


def open_teacher(
    config: Config, train: PromptSet, chat: Chat, student: PreTrainedConfig, closers: ExitStack, notify: Notify
) -> TeacherSetup:
    settings, model, shape, server, context = config.teacher, None, None, None, context_of(student)
    prompts = teacher_prompts(settings.prompt_template, train)
    if settings.url is not None:
        server = closers.enter_context(closing(VllmTeacher(settings.url, config.sampling.timeout_s)))
        server.connect(chat.tokenizer)
        context = server.context
    elif settings.name != SELF:
        with _named_as_teacher():
            model = resolved(ModelSettings(name=settings.name, trust_remote_code=config.model.trust_remote_code))
            model_config, tokenizer = loading.load_config(model), loading.load_tokenizer(model)
            shape, context = ModelShape.of(loading.load_meta_model(model, model_config)), context_of(model_config)
        _require_same_vocabulary(chat.tokenizer, tokenizer, config)
        if tokenizer.chat_template != chat.tokenizer.chat_template:
            notify("The teacher has another chat template than the student, and will read prompts in the student's.")
    longest = _longest_prompt(train, prompts, chat, context, config.sampling.max_new_tokens, notify)
    return TeacherSetup(model, shape, server, prompts, context, longest + config.sampling.max_new_tokens)


@contextmanager
def _named_as_teacher() -> Iterator[None]:
    """The functions that load a model blame model.name."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("model.name", "teacher.name")) from error


def _require_same_vocabulary(student: Any, teacher: Any, config: Config) -> None:
    """The teacher may have further tokens, since the student never writes those."""
    own, theirs = student.get_vocab(), teacher.get_vocab()
    if differing := sorted((token for token in own if theirs.get(token) != own[token]), key=own.get):
        token = differing[0]
        raise InputError(
            f"teacher.name: {config.teacher.name} has another vocabulary than {config.model.name}: "
            f"{len(differing):,} of {len(own):,} tokens differ, such as {token!r}, which is id {own[token]} for the "
            f"student and {theirs.get(token, 'unknown')} for the teacher. The teacher scores the student's own token "
            "ids, so choose one with the same tokenizer. Or train on its answers, with algorithm.preset=sft."
        )


def _longest_prompt(
    train: PromptSet, prompts: TeacherPrompts | None, chat: Chat, context: int | None, new_tokens: int, notify: Notify
) -> int:
    """In tokens, as the teacher sees it. Refuses a prompt that leaves its context no room for an answer."""
    sizes = train.size_bounds().tolist() if prompts is None else _hinted_sizes(train, prompts, notify)
    sizes = (image_bounds(train, chat) + sizes).tolist()
    # No token is shorter than a byte, so only a prompt of enough bytes can have too many tokens.
    limit, template = None if context is None else context - new_tokens, len(chat.encode("?")) + BYTES_PER_MESSAGE
    may_be_long = [] if limit is None else [index for index, size in enumerate(sizes) if size + template > limit]
    longest = 0
    for index in sorted({*may_be_long, *heapq.nlargest(LARGEST_MEASURED, range(len(sizes)), key=sizes.__getitem__)}):
        tokens = len(chat.encode(train[index].content if prompts is None else prompts.content(train[index])))
        if limit is not None and tokens > limit:
            raise InputError(
                f"{train.where(index)}: the teacher's prompt has {tokens} tokens, which with sampling.max_new_tokens="
                f"{new_tokens} is over its context of {context}. Shorten the row, lower sampling.max_new_tokens, or "
                "give the teacher a longer context."
            )
        longest = max(longest, tokens)
    return longest


def _hinted_sizes(train: PromptSet, prompts: TeacherPrompts, notify: Notify) -> list[int]:
    """An upper bound on the bytes of each of the teacher's prompts. It also looks for rows without their hint."""
    sizes, blank = [], {}
    for index in range(len(train)):
        prompt = train[index]
        content = prompts.content(prompt)
        sizes.append(len(repr(content).encode()) + BYTES_PER_MESSAGE * (not isinstance(content, str) and len(content)))
        if column := prompts.missing_column(prompt):
            blank[index] = column
    if blank:
        first = min(blank)
        fault = f"{train.where(first)}: {blank[first]!r} is blank, and teacher.prompt_template shows it"
        if len(blank) == len(train):
            raise InputError(f"{fault}. No row has all that the template names. Fill it in, or name another column.")
        notify(f"{fault}, so the teacher has no hint there ({len(blank):,} such rows in all).")
    return sizes
