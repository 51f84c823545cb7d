"""An import in progress. Every key of the file ends up mapped, listed in the report, or blocking training."""

import fnmatch
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rollwise.config.importers.imported_file import ImportedFile
from rollwise.config.keys import FIELDS, closest, is_under
from rollwise.config.layers import Layer, layer_of, short_repr, stack, to_type
from rollwise.config.yaml_text import Unquoted
from rollwise.errors import InputError

Status = Literal["read", "infrastructure", "off"]
# Given the name of a loss, returns the names of the `algorithm` settings that it takes, such as `clip_low`.
LossSettings = Callable[[str], Collection[str]]


@dataclass
class Conversion:
    """A `key` is the other trainer's, and a `setting` is rollwise's."""

    trainer: str
    file: ImportedFile
    overrides: Layer
    waive: Sequence[str]
    loss_settings: LossSettings | None
    settings: Layer = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _statuses: dict[str, Status] = field(default_factory=dict)
    _blockers: list[tuple[str, str, tuple[str, ...]]] = field(default_factory=list)  # the arguments of `block`

    def get(self, key: str, default: Any = None, *, resolve: bool = True) -> Any:
        self._set_status(key, "read")
        return self.file.value(key, default, resolve=resolve)

    def number(self, key: str, default: float) -> float:
        """A null counts as absent, here and in `count` and `flag`."""
        return default if (value := self.get(key)) is None else float(to_type(value, float, key))

    def count(self, key: str, default: int, least: int = 1) -> int:
        count = default if (value := self.get(key)) is None else int(to_type(value, int, key))
        if count < least:
            raise InputError(f"{key} must be at least {least}, but is {count}.")
        return count

    def flag(self, key: str, default: bool = False) -> bool:
        return default if (value := self.get(key)) is None else bool(to_type(value, bool, key))

    def device_count(self, key: str) -> int:
        """The key stays infrastructure. A value that is left for a launcher to fill in counts as 1."""
        try:
            return max(1, int(to_type(self.file.value(key, 1), int, key)))
        except InputError:
            return 1

    def is_enabled(self, section: str) -> bool:
        """Whether `section.enabled` is true. If not, nothing else in the section counts."""
        if not (enabled := self.flag(f"{section}.enabled")):
            self._set_status(section, "off")
        return enabled

    def resolved(self, setting: str) -> Any:
        """The setting's value so far, with the user's overrides applied."""
        return self.overrides.get(setting, self.settings.get(setting, FIELDS[setting].default))

    def set(self, setting: str, value: Any) -> None:
        self.settings = stack(self.settings, layer_of({setting: value}))

    def copy(self, key: str, setting: str, default: Any = None) -> None:
        """Maps a key that means the same as the setting. With no value and no default, rollwise's default stands."""
        if not isinstance(self.overrides.get(setting, {}), dict):
            self._set_status(key, "read")  # not resolved, so that an override can fill a ???
        elif (value := self.get(key)) is not None or default is not None:
            try:
                self.set(setting, default if value is None else value)
            except InputError as error:
                raise InputError(f"{key}: {error}") from None

    def note(self, text: str, *lifted_by: str) -> None:
        """Tells the user, unless they override one of the settings in `lifted_by`, which would make it untrue."""
        if self.overrides.keys().isdisjoint(lifted_by):
            self.notes.append(text)

    def block(self, key: str, reason: str, *lifted_by: str) -> None:
        """Blocks training until the user waives the key, or overrides one of the settings in `lifted_by`."""
        self._set_status(key, "read")
        self._blockers.append((key, reason, lifted_by))

    def unsupported(self, key: str, reason: str, *lifted_by: str, harmless: tuple[Any, ...] = ()) -> None:
        """A feature that rollwise lacks. It blocks training unless it is off or has a `harmless` value."""
        written = self.get(key)
        value = written if written in harmless else typed(written)
        if _is_off(value):
            self._set_status(key, "off")
        elif value not in harmless:
            self.block(key, reason, *lifted_by)

    def mark(self, status: Status, *patterns: str) -> None:
        """Gives a status to the keys that have none yet, and match a glob pattern or lie under a match."""
        for pattern in patterns:
            for match in fnmatch.filter([f"{key}." for key in self.file.written], f"{pattern}.*"):
                self._statuses.setdefault(match[:-1], status)

    def read_text(self, key: str, *lifted_by: str) -> str | None:
        """The content of the file that a key names. The trainer runs from its repository's root, some folder above."""
        if (name := self.get(key)) is None or lifted_by[0] in self.overrides:
            return None
        try:
            places = (folder / str(name) for folder in (Path(), *self.file.path.resolve().parents))
            return next(filter(Path.is_file, places)).read_text(encoding="utf-8-sig")
        except (StopIteration, OSError, ValueError):
            self.block(key, f"no UTF-8 file {short_repr(name)} is here or in a folder above the settings", *lifted_by)
            return None

    def note_layout(self, learners: int, samplers: int, colocate: bool, uses_vllm: bool) -> None:
        """The layout is only suggested, so that an imported file runs on one machine."""
        if uses_vllm:
            self.note("rollwise's own engine samples in place of vLLM, until sampling.engine=vllm.", "sampling.engine")
        if max(learners, samplers) > 1 and "cluster.engine" not in self.overrides:
            layout = f"cluster.engine=ray cluster.learners={learners}"
            if self.resolved("sampling.engine") == "native":
                layout += f" cluster.samplers={samplers}"
                layout += " cluster.colocate=true" if colocate and not self.resolved("run.max_staleness") else ""
            elif not self.resolved("sampling.urls"):
                layout += ", and sampling.urls to vLLM servers that you start"
            self.note(f"The file is for several GPUs, and this runs on one device. For its layout, set: {layout}")

    def report(self) -> tuple[list[str], list[str]]:
        """Returns the notices and the blockers."""
        for key, value in self.file.written.items():
            if key not in self._statuses and not _is_off(value):
                self._blockers.append((key, "rollwise does not know this key, so it may change the learning", ()))
            self._statuses.setdefault(key, "off" if _is_off(value) else "read")
        waivable = [key for key, *_ in self._blockers] + ["all"]
        if wrong := next((key for key in self.waive if key not in waivable and not self._keys(key)), None):
            hint = closest(wrong, [*waivable, *self.file.written])
            raise InputError(f"--waive {short_repr(wrong)} is not a key of this file. The closest is {hint}.")
        notices, blockers = [f"Read {self.file.path} as {self.trainer} settings."], []
        for status, title in (("infrastructure", "Infrastructure that does not apply"), ("off", "Off or unused there")):
            if names := self._summary(status):
                notices.append(f"{title}: {names}")
        notices += self.notes
        for key, reason, lifted_by in self._blockers:
            if lifted := [setting for setting in lifted_by if setting in self.overrides]:
                notices.append(f"{key}: {reason}. Going on with your {lifted[0]}.")
            elif "all" in self.waive or key in self.waive:
                notices.append(f"{key}: {reason}. Waived.")
            else:
                override = f"Override {' or '.join(lifted_by)}, or go" if lifted_by else "Go"
                blockers.append(f"{key}: {reason}. {override} on without it: --waive {key}")
        return notices, blockers

    def _set_status(self, key: str, status: Status) -> None:
        self._statuses |= dict.fromkeys(self._keys(key), status)

    def _keys(self, key: str) -> list[str]:
        """The file's keys at or under one. A key above it counts if it is a `${...}` for a whole section."""
        written = self.file.written
        references = [above for above in _sections(key) if str(written.get(above)).startswith("${")]
        return references + [known for known in written if is_under(known, key)]

    def _summary(self, status: str) -> str:
        """The keys with a status, where a whole section is `name.*`."""
        mixed = {section for key, other in self._statuses.items() if other != status for section in _sections(key)}
        keys = (key for key in self.file.written if self._statuses[key] == status)
        names = (next((f"{section}.*" for section in _sections(key) if section not in mixed), key) for key in keys)
        return ", ".join(dict.fromkeys(names))


def typed(value: Any) -> Any:
    """A number or a boolean, even if it was quoted or came from the environment as text."""
    return Unquoted(value).typed() if isinstance(value, str) else value


def _sections(key: str) -> list[str]:
    return [key[:index] for index, char in enumerate(key) if char == "."]


def _is_off(value: Any) -> bool:
    """0 is not off: it may be a bound or a reward."""
    return value is None or value is False or value in ("", [], {})
