"""Adding the hook to a host's settings and taking it out, leaving the rest as it was."""

import shlex
import subprocess
import sys
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from treeship_a2a.integrations.hook import DEADLINE
from treeship_a2a.integrations.hook_settings import EVENT, OR_BLOCK, Settings, is_ours
from treeship_a2a.settings import Location, directory_in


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
        return f"{shlex.join(words)} {OR_BLOCK}"
    return subprocess.list2cmdline(words)


def install(host: Host, file: Path, command: str) -> bool:
    """Make `command` the one hook of ours in `file`, and say whether that changed it."""
    settings = Settings(file)
    hook = {"type": "command", "command": command, "timeout": int(6 * DEADLINE), **host.extra}
    ours = [(group.get("matcher"), dict(each)) for group, each in settings.our_hooks()]
    if ours == [(host.matcher, hook)]:
        return False
    if [matcher for matcher, _ in ours] == [host.matcher]:
        settings.replace_our_hook(hook)
    else:
        settings.remove_our_hooks(keeps_positions=host.trusts_by_position)
        settings.add({"matcher": host.matcher, "hooks": [hook]})
    settings.save()
    return True


def uninstall(host: Host, file: Path) -> bool:
    settings = Settings(file)
    if changed := bool(settings.our_hooks()):
        settings.remove_our_hooks(keeps_positions=host.trusts_by_position)
        settings.save()
    return changed


def installed_commands(file: Path) -> list[str]:
    return [str(hook["command"]) for _, hook in Settings(file).our_hooks()]


def why_it_is_skipped(host: Host, file: Path, project: Path | None) -> str | None:
    """What in the settings keeps the host from running the hook in `file`, in this project."""
    for group, hook in Settings(file).our_hooks():
        is_whole = group.get("matcher") in (None, "", "*", ".*") and hook.get("type") == "command"
        timeout = hook.get("timeout", inf)
        if not is_whole or hook.get("async") or type(timeout) is str or timeout <= DEADLINE:
            return "it has been edited, and cannot block every tool: run `hook install` again"
    here = host.settings_file(project or Path.cwd())
    layers = [host.settings_file(None), here, here.with_stem(f"{here.stem}.local")]
    for layer in reversed(layers):  # the last that says anything decides
        document = Settings(layer).document
        features = document.get("features", {})
        if (is_on := features.get("hooks", features.get("codex_hooks"))) is False:
            return f"{layer} turns hooks off under [features]"
        if (is_off := document.get("disableAllHooks")) is True:
            return f"{layer} has disableAllHooks"
        if is_on or is_off is False:
            break
    return _why_untrusted(layers[0], file) if host.trusts_by_position else None


def _why_untrusted(user_file: Path, file: Path) -> str | None:
    states = Settings(user_file).document.get("hooks", {}).get("state", {})
    if not states and {*user_file.parent.glob("*")} <= {user_file}:
        return None  # Codex has never run here, and will ask when it does
    groups = Settings(file).document["hooks"][EVENT]
    for number, group in enumerate(groups):
        for index in (at for at, hook in enumerate(group.get("hooks", [])) if is_ours(hook)):
            keys = (f"{each}:pre_tool_use:{number}:{index}" for each in (file, file.resolve()))
            state: Any = next(filter(None, map(states.get, keys)), {})
            if not state.get("trusted_hash") or state.get("enabled") is False:
                return "Codex has it as untrusted or disabled: trust it with /hooks"
    return None
