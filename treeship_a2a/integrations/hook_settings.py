"""A host's file of settings, changed only in our hook, or not at all."""

import json
import re
import shlex
import stat
import tomllib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomlkit

from treeship_a2a.errors import InvalidInput
from treeship_a2a.files import write_atomically

EVENT = "PreToolUse"
OR_BLOCK = "|| exit 2"
#: Takes the place of a hook of ours that others follow in its group.
_PLACEHOLDER = {"type": "command", "command": "exit 0"}
#: A group in TOML, from its heading to the next heading that is not one of its hooks'.
_GROUP = re.compile(
    rf"^\[\[hooks\.{EVENT}\]\].*?(?=^\[(?!\[hooks\.{EVENT}\.)|\Z)", re.MULTILINE | re.DOTALL
)
_PROGRAM = re.compile(r"treeship[-_]a2a(\.exe)?$")


class Settings:
    def __init__(self, file: Path) -> None:
        self._file = file.resolve()  # dotfiles are often links, which must stay links
        self._is_toml = file.suffix == ".toml"
        try:
            self._data = self._file.read_bytes() if self._file.exists() else b""
            self._text = self._data.decode(json.detect_encoding(self._data)).replace("\r\n", "\n")
            self.document: Any = self._parse(self._text)
            self.our_hooks()
            self.document.get("features", {}).get("hooks")
        except (OSError, ValueError) as error:
            raise InvalidInput(f"{file} cannot be read, and was left as it is: {error}") from None
        except AttributeError, TypeError:
            raise InvalidInput(f"{file} has no table of hooks, and was left as it is") from None

    def our_hooks(self) -> list[tuple[Any, Any]]:
        return _our_hooks(self.document)

    def replace_our_hook(self, hook: dict[str, Any]) -> None:
        self._change(lambda document: _replace(_our_hooks(document)[0][1], hook))

    def remove_our_hooks(self, *, keeps_positions: bool) -> None:
        if self.our_hooks():
            self._change(partial(_remove_ours, keeps_positions=keeps_positions))

    def add(self, group: dict[str, Any]) -> None:
        def add_to(document: Any) -> None:
            if "hooks" not in document:
                document["hooks"] = {}
            if EVENT not in document["hooks"]:
                document["hooks"][EVENT] = []
            document["hooks"][EVENT].append(group)

        # A table at the end fits any layout but an inline one, and takes in no other setting.
        table = tomlkit.dumps({"hooks": {EVENT: [group]}})
        self._change(add_to, f"{self._text.rstrip()}\n\n{table}".lstrip("\n"))

    def save(self) -> None:
        text = self._text.replace("\n", "\r\n") if b"\r\n" in self._data else self._text
        data = BOM_UTF8 * self._data.startswith(BOM_UTF8) + text.encode(errors="backslashreplace")
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            mode = stat.S_IMODE(self._file.stat().st_mode) if self._file.exists() else 0o644
            write_atomically(self._file, data, mode=mode)
        except OSError as error:
            raise InvalidInput(f"{self._file} cannot be written: {error}") from None

    def _parse(self, text: str) -> Any:
        return tomllib.loads(text) if self._is_toml else json.loads(text.strip() or "{}")

    def _change(self, edit: Callable[[Any], None], *proposed: str) -> None:
        """Take the first text that reads back as meant. tomlkit gets some layouts wrong."""
        edit(self.document)
        if not self._is_toml:
            indent = re.search(r"^[ \t]+", self._text, re.MULTILINE)
            text = json.dumps(self.document, indent=indent[0] if indent else 2, ensure_ascii=False)
            self._text = text + "\n"
            return
        before, meant = self._text, self.document
        tries = [*proposed]
        with suppress(tomlkit.exceptions.TOMLKitError, ValueError, LookupError):
            edit(styled := tomlkit.parse(before))
            tries.append(_with_comments_of(before, styled.as_string()))
        for group in _GROUP.finditer(before):
            tries.append(_with_comments_of(before, before[: group.start()] + before[group.end() :]))
        for text in tries:
            with suppress(ValueError):
                if _without_empty_hooks(self._parse(text)) == _without_empty_hooks(meant):
                    self._text = text
                    return
        raise InvalidInput(
            f"{self._file} has a layout that this cannot change safely, and was left as it is: "
            f"put its hooks under [[hooks.{EVENT}]] headings that follow one another"
        )


def is_ours(hook: Any) -> bool:
    """Whether it runs our hook and nothing else, which a user's own must not be taken for."""
    with suppress(ValueError):
        words = words_of(str(hook.get("command", "")).replace("\\", "/"))
        runs_it = any(_PROGRAM.search(a) and b == "hook" for a, b in pairwise(words))
        return runs_it and not {"&&", "||", "|", ";"} & {*words}
    return False


def words_of(command: str) -> list[str]:
    return shlex.split(command.removesuffix(OR_BLOCK), comments=True)


def _without_empty_hooks(document: dict[str, Any]) -> dict[str, Any]:
    return {"hooks": {}, **document}


def _our_hooks(document: Any) -> list[tuple[Any, Any]]:
    groups = document.get("hooks", {}).get(EVENT, [])
    if not isinstance(groups, list):
        raise TypeError(EVENT)
    return [(group, hook) for group in groups for hook in group.get("hooks", []) if is_ours(hook)]


def _remove_ours(document: Any, *, keeps_positions: bool) -> None:
    hooks = document["hooks"]
    groups = hooks[EVENT]
    for number in reversed(range(len(groups))):
        listed = groups[number].get("hooks", [])
        ours = [index for index, hook in enumerate(listed) if is_ours(hook)]
        for index in reversed(ours):
            if keeps_positions and index < len(listed) - 1:
                _replace(listed[index], _PLACEHOLDER)
            else:
                del listed[index]
        if ours and not listed and not (keeps_positions and number < len(groups) - 1):
            del groups[number]
        elif ours and not listed:  # an empty list of tables has no spelling
            del groups[number]["hooks"]
    if not groups:
        del hooks[EVENT]
    if not document.get("hooks", True):
        del document["hooks"]


def _with_comments_of(before: str, after: str) -> str:
    """Put back the comments that followed a removed table, which tomlkit counts as part of it."""
    old, new = before.splitlines(), after.splitlines()
    lost = Counter(old) - Counter(new)
    lines: list[str] = []
    for change, start, end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        lines += new[new_start:new_end]
        if change != "equal":
            lines += [line for line in old[start:end] if line in lost and line.lstrip()[:1] == "#"]
    return "".join(f"{line}\n" for line in lines)


def _replace(hook: Any, fields: dict[str, Any]) -> None:
    for name in [name for name in hook if name not in fields]:
        del hook[name]
    hook.update(fields)
