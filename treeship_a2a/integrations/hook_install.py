"""Adding the hook to a host's settings and taking it out, leaving the rest as it was."""

import json
import re
import shlex
import stat
import subprocess
import sys
from codecs import BOM_UTF8
from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from treeship_a2a.errors import InvalidInput
from treeship_a2a.files import write_atomically
from treeship_a2a.integrations.hook import DEADLINE
from treeship_a2a.settings import Location, directory_in

_EVENT = "PreToolUse"
_OR_BLOCK = "|| exit 2"
#: Takes the place of a hook of ours that others follow in its group.
_PLACEHOLDER = {"type": "command", "command": "exit 0"}
_OURS = re.compile(r"""treeship[-_]a2a(\.exe)?['"]? hook\b""")


class Host(NamedTuple):
    actor: str
    directory: str
    #: The variable by which the host moves its user-level directory.
    home_variable: str
    file_name: str
    matcher: str
    extra: dict[str, str]
    #: Whether it trusts each hook by its position, so that none may be moved.
    trusts_by_position: bool = False

    def settings_file(self, project: Path | None) -> Path:
        if project:
            return project.absolute() / self.directory / self.file_name
        return directory_in(self.home_variable, f"~/{self.directory}") / self.file_name


HOSTS = {
    "claude-code": Host(
        "agent://claude-code",
        ".claude",
        "CLAUDE_CONFIG_DIR",
        "settings.json",
        "*",
        {"onFailure": "block"},
    ),
    "codex": Host("agent://codex", ".codex", "CODEX_HOME", "config.toml", ".*", {}, True),
}


def hook_command(host: Host, location: Location, actor: str) -> str:
    # -P keeps a module in the agent's own directory from standing in for one of ours.
    words = [sys.executable, "-P", "-m", "treeship_a2a", "hook", "--actor", actor]
    words += ["--workspace", str(location.path)]
    if location.key_file != location.path / "key.pem":
        words += ["--key-file", str(location.key_file)]
    if sys.platform == "win32":
        return _windows_command(host, words)
    # A deleted environment exits 127, which both hosts would take for permission.
    return shlex.join(["/bin/sh", "-c", '"$0" "$@" || exit 2', *words])


def _windows_command(host: Host, words: list[str]) -> str:
    """Claude Code runs it in Git Bash, which drops backslashes. Windows takes either slash."""
    words = [word.replace("\\", "/") for word in words]
    if host is HOSTS["claude-code"]:
        return f"{shlex.join(words)} {_OR_BLOCK}"
    return subprocess.list2cmdline(words)


def words_of(command: str) -> list[str]:
    return shlex.split(command.removesuffix(_OR_BLOCK))


def install(host: Host, file: Path, command: str) -> bool:
    """Make `command` the one hook of ours in `file`, and say whether that changed it."""
    settings = _Settings(file)
    hook = {"type": "command", "command": command, "timeout": int(6 * DEADLINE), **host.extra}
    ours = [(group.get("matcher"), dict(each)) for group, each in settings.our_hooks()]
    if ours == [(host.matcher, hook)]:
        return False
    if [matcher for matcher, _ in ours] == [host.matcher]:
        _replace(settings.our_hooks()[0][1], hook)
    else:
        settings.remove_our_hooks(keeps_positions=host.trusts_by_position)
        settings.add({"matcher": host.matcher, "hooks": [hook]})
    settings.save()
    return True


def uninstall(host: Host, file: Path) -> bool:
    settings = _Settings(file)
    if changed := bool(settings.our_hooks()):
        settings.remove_our_hooks(keeps_positions=host.trusts_by_position)
        settings.save()
    return changed


def installed_commands(file: Path) -> list[str]:
    return [str(hook["command"]) for _, hook in _Settings(file).our_hooks()]


def why_it_is_skipped(host: Host, file: Path, project: Path | None) -> str | None:
    """What in the settings keeps the host from running the hook in `file`, in this project."""
    here = host.settings_file(project or Path.cwd())
    layers = [host.settings_file(None), here, here.with_stem(f"{here.stem}.local")]
    for layer in reversed(layers):  # the last that says anything decides
        document = _Settings(layer).document
        features = document.get("features", {})
        if (is_on := features.get("hooks", features.get("codex_hooks"))) is False:
            return f"{layer} turns hooks off under [features]"
        if (is_off := document.get("disableAllHooks")) is True:
            return f"{layer} has disableAllHooks"
        if is_on or is_off is False:
            break
    return _why_untrusted(layers[0], file) if host.trusts_by_position else None


def _why_untrusted(user_file: Path, file: Path) -> str | None:
    states = _Settings(user_file).document.get("hooks", {}).get("state", {})
    if not states and {*user_file.parent.glob("*")} <= {user_file}:
        return None  # Codex has never run here, and will ask when it does
    groups = _Settings(file).document["hooks"][_EVENT]
    for number, group in enumerate(groups):
        for index in (at for at, hook in enumerate(group.get("hooks", [])) if _is_ours(hook)):
            keys = (f"{each}:pre_tool_use:{number}:{index}" for each in (file, file.resolve()))
            state: Any = next(filter(None, map(states.get, keys)), {})
            if not state.get("trusted_hash") or state.get("enabled") is False:
                return "Codex has it as untrusted or disabled: trust it with /hooks"
    return None


class _Settings:
    def __init__(self, file: Path) -> None:
        self._file = file.resolve()  # dotfiles are often links, which must stay links
        self._is_toml = file.suffix == ".toml"
        try:
            self._data = self._file.read_bytes() if self._file.exists() else b""
            text = self._data.decode(json.detect_encoding(self._data)).replace("\r\n", "\n")
            self._text = text
            self.document: Any = (
                tomlkit.parse(text) if self._is_toml else json.loads(text.strip() or "{}")
            )
            self.our_hooks()
        except (OSError, ValueError, tomlkit.exceptions.TOMLKitError) as error:
            raise InvalidInput(f"{file} cannot be read, and was left as it is: {error}") from None
        except (AttributeError, TypeError):
            raise InvalidInput(f"{file} has no table of hooks, and was left as it is") from None

    def our_hooks(self) -> list[tuple[Any, Any]]:
        groups = self.document.get("hooks", {}).get(_EVENT, [])
        if not isinstance(groups, list):
            raise TypeError(_EVENT)
        pairs = [(group, hook) for group in groups for hook in group.get("hooks", [])]
        return [(group, hook) for group, hook in pairs if _is_ours(hook)]

    def remove_our_hooks(self, *, keeps_positions: bool) -> None:
        if not self.our_hooks():
            return
        hooks = self.document["hooks"]
        groups = hooks[_EVENT]
        for number in reversed(range(len(groups))):
            listed = groups[number].get("hooks", [])
            ours = [index for index, hook in enumerate(listed) if _is_ours(hook)]
            for index in reversed(ours):
                if keeps_positions and index < len(listed) - 1:
                    _replace(listed[index], _PLACEHOLDER)
                else:
                    del listed[index]
            if ours and not listed and not (keeps_positions and number < len(groups) - 1):
                del groups[number]
        if not groups:
            del hooks[_EVENT]
        if not self.document.get("hooks", True):
            del self.document["hooks"]
        if self._is_toml:
            self.document = tomlkit.parse(_with_comments_of(self._text, self.document.as_string()))

    def add(self, group: dict[str, Any]) -> None:
        if "hooks" not in self.document:
            self.document["hooks"] = tomlkit.table(is_super_table=True) if self._is_toml else {}
        hooks = self.document["hooks"]
        if _EVENT in hooks:
            hooks[_EVENT].append(group)
        else:
            hooks[_EVENT] = [group]

    def save(self) -> None:
        if self._is_toml:
            text = tomlkit.dumps(self.document)
        else:
            indent = re.search(r"^[ \t]+", self._text, re.MULTILINE)
            text = json.dumps(self.document, indent=indent[0] if indent else 2, ensure_ascii=False)
            text += "\n"
        data = (text.replace("\n", "\r\n") if b"\r\n" in self._data else text).encode()
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            mode = stat.S_IMODE(self._file.stat().st_mode) if self._file.exists() else 0o644
            write_atomically(
                self._file, BOM_UTF8 * self._data.startswith(BOM_UTF8) + data, mode=mode
            )
        except OSError as error:
            raise InvalidInput(f"{self._file} cannot be written: {error}") from None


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


def _is_ours(hook: Any) -> bool:
    return bool(_OURS.search(str(hook.get("command", ""))))


def _replace(hook: Any, fields: dict[str, Any]) -> None:
    for name in [name for name in hook if name not in fields]:
        del hook[name]
    hook.update(fields)
