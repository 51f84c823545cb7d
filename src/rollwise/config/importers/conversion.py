"""The ledger of an import: every key of the peer's file is mapped, listed, or blocks training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from rollwise.config.importers.peer_file import PeerFile
from rollwise.config.keys import FIELDS, likeness
from rollwise.config.layers import Layer, layer_of, stack
from rollwise.config.values import number_value, shown, truth
from rollwise.config.yaml_text import Plain
from rollwise.errors import InputError

Fate = Literal["read", "infrastructure", "off"]


@dataclass(frozen=True)
class Blocker:
    key: str
    reason: str
    lifted_by: tuple[str, ...]  # overriding one of these settings is the user's answer to it


class Conversion:
    def __init__(self, peer: str, file: PeerFile, chosen: Layer) -> None:
        self.peer = peer
        self.file = file
        self.chosen = chosen  # the user's overrides, which derived sizes follow
        self.settings: Layer = {}
        self._fates: dict[str, Fate] = {}
        self._notes: list[str] = []
        self._blockers: list[Blocker] = []

    def get(self, key: str, default: Any = None, *, resolve: bool = True) -> Any:
        self._fates |= dict.fromkeys(self._keys(key), "read")
        return self.file.value(key, default, resolve=resolve)

    def number(self, key: str, default: float) -> float:
        """A null counts as absent, here and in `count` and `flag`."""
        value = self.get(key)
        return default if value is None else number_value(value, False, key)

    def count(self, key: str, default: int, least: int = 1) -> int:
        value = self.get(key)
        count = default if value is None else int(number_value(value, True, key))
        if count < least:
            raise InputError(f"{key} must be at least {least}, but is {count}.")
        return count

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        if value is not None and truth(value) is None:
            raise InputError(f"{key} must be true or false, but is {shown(value)}.")
        return default if value is None else bool(truth(value))

    def is_on(self, section: str) -> bool:
        """Whether `section.enabled` is true. If not, nothing else in the section counts."""
        if self.flag(f"{section}.enabled"):
            return True
        self._fates |= dict.fromkeys(self._keys(section), "off")
        return False

    def ours(self, setting: str) -> Any:
        """The value that one of our settings will have, as far as the conversion has come."""
        return self.chosen.get(setting, self.settings.get(setting, FIELDS[setting].default))

    def set(self, setting: str, value: Any) -> None:
        self.settings = stack(self.settings, layer_of({setting: value}))

    def copy(self, key: str, setting: str, default: Any = None) -> None:
        """Maps a key that means just what our setting does. With no value and no default, our default stands."""
        if setting in self.chosen and not isinstance(self.chosen[setting], dict):
            self._fates |= dict.fromkeys(self._keys(key), "read")  # unresolved, so that an override can fill a ???
            return
        value = self.get(key)
        try:
            if value is not None or default is not None:
                self.set(setting, default if value is None else value)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    def note(self, text: str) -> None:
        self._notes.append(text)

    def block(self, key: str, reason: str, *lifted_by: str) -> None:
        self._fates |= dict.fromkeys(self._keys(key), "read")
        self._blockers.append(Blocker(key, reason, lifted_by))

    def lack(self, key: str, reason: str, *lifted_by: str, harmless: tuple[Any, ...] = ()) -> None:
        """A feature that we do not have. It blocks training unless it is empty or has a `harmless` value."""
        value = self.get(key)
        if value not in harmless:
            value = unquoted(value)
        if _is_off(value):
            self._fates |= dict.fromkeys(self._keys(key), "off")
        elif value not in harmless:
            self.block(key, reason, *lifted_by)

    def skip(self, fate: Fate, *patterns: str) -> None:
        """Settles the keys that match a pattern, or lie under a match, and have no fate yet."""
        for key in self.file.written:
            if any(fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*") for pattern in patterns):
                self._fates.setdefault(key, fate)

    def text_of(self, key: str, *lifted_by: str) -> str | None:
        """The content of the file that a key names. One that cannot be read blocks training."""
        name = self.get(key)
        if name is None or lifted_by[0] in self.chosen:
            return None
        try:
            return (self.file.nearby(str(name)) or Path(name)).read_text(encoding="utf-8-sig")
        except (OSError, TypeError, ValueError):
            self.block(key, f"no UTF-8 file {shown(name)} is here or in a folder above the settings", *lifted_by)
            return None

    def finish(self, waive: Sequence[str]) -> tuple[list[str], list[str]]:
        """The notices and the blockers."""
        for key, value in self.file.written.items():
            if key not in self._fates and _is_off(value):
                self._fates[key] = "off"
            elif key not in self._fates:
                self.block(key, "rollwise does not know this key, so it may change the learning")
        self._check_waivers(waive)
        notices = [f"Read {self.file.path} as {self.peer} settings."]
        for fate, heading in (("infrastructure", "Infrastructure that does not apply"), ("off", "Off or unused there")):
            if names := ", ".join(self._listed(fate)):
                notices.append(f"{heading}: {names}")
        notices += self._notes
        blockers = []
        for blocker in self._blockers:
            fault = f"{blocker.key}: {blocker.reason}."
            if lifted := [key for key in blocker.lifted_by if key in self.chosen]:
                notices.append(f"{fault} Going on with your {lifted[0]}.")
            elif "all" in waive or blocker.key in waive:
                notices.append(f"{fault} Waived.")
            else:
                override = f"Override {' or '.join(blocker.lifted_by)}, or go" if blocker.lifted_by else "Go"
                blockers.append(f"{fault} {override} on without it: --waive {blocker.key}")
        return notices, blockers

    def _check_waivers(self, waive: Sequence[str]) -> None:
        keys = [blocker.key for blocker in self._blockers]
        for key in waive:
            if key not in (*keys, "all") and not self._keys(key):
                closest = max([*keys, "all"], key=lambda known: likeness(key, known))
                raise InputError(f"--waive {shown(key)} is not a key of this file. The closest is {closest}.")

    def _keys(self, key: str) -> list[str]:
        """The file's keys at or under one. One above it counts if it is a `${...}` that stands for a whole section."""
        return [
            known
            for known, value in self.file.written.items()
            if f"{known}.".startswith(f"{key}.") or (key.startswith(f"{known}.") and str(value).startswith("${"))
        ]

    def _listed(self, fate: str) -> Iterator[str]:
        """The keys with a fate, a whole section as `name.*`."""
        mixed = {section for key, other in self._fates.items() if other != fate for section in _sections(key)}
        names = (
            next((f"{section}.*" for section in _sections(key) if section not in mixed), key)
            for key in self.file.written
            if self._fates[key] == fate
        )
        yield from dict.fromkeys(names)


def unquoted(value: Any) -> Any:
    """A number or truth value, even if it was quoted or came from the environment as text."""
    return Plain(value).guess() if isinstance(value, str) else value


def _sections(key: str) -> list[str]:
    return [key[:place] for place, char in enumerate(key) if char == "."]


def _is_off(value: Any) -> bool:
    """0 is not off: it may be a bound or a reward."""
    return value is None or value is False or value in ("", [], {})
