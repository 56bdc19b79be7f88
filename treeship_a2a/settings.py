"""What arguments and the environment say. No other module reads the environment."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
lazy from socket import gethostname

from treeship_a2a.errors import InvalidInput
from treeship_a2a.files import stamp_of

DEFAULT_STALENESS = 5.0
#: Marks the processes that a task starts.
TASK_VARIABLE = "TREESHIP_A2A_TASK"
PathArgument = str | os.PathLike[str]


class Location(NamedTuple):
    """A workspace's directory, and the settings that override what it holds."""

    path: Path
    key_file: Path
    key_text: str | None = None
    ledger_url: str | None = None
    root: str | None = None

    def __repr__(self) -> str:
        # The default would put a private key and a database password in tracebacks.
        return f"Location({str(self.path)!r})"

    @property
    def config_file(self) -> Path:
        return self.path / "workspace.json"

    @property
    def ledger_file(self) -> Path:
        return self.path / "ledger.db"

    @property
    def markers(self) -> Path:
        return self.path / "halts"

    @property
    def halt_file(self) -> Path:
        return self.path / "HALT"


class Surroundings(NamedTuple):
    """What decides where a process finds other systems' halts."""

    home: Path | None
    #: The current directory, unless it was deleted.
    directory: Path | None
    treeship_config: Path | None


def locate(
    workspace: PathArgument | Location | None = None, key_file: PathArgument | None = None
) -> Location:
    """Resolve the arguments and the environment once, so that a later chdir changes nothing."""
    known = getattr(workspace, "location", workspace)  # a Workspace has resolved its own
    if isinstance(known, Location):
        return known._replace(key_file=_absolute(key_file), key_text=None) if key_file else known
    path = _absolute(known) if known else _default_directory()
    named_key = key_file or os.environ.get("TREESHIP_A2A_KEY_FILE")
    if "PRIVATE KEY" in str(named_key):
        raise InvalidInput("a key file is named by its path; PEM text goes in $TREESHIP_A2A_KEY")
    return Location(
        path=path,
        key_file=_absolute(named_key) if named_key else path / "key.pem",
        key_text=None if named_key else os.environ.get("TREESHIP_A2A_KEY") or None,
        ledger_url=_secret("TREESHIP_A2A_LEDGER"),
        root=_secret("TREESHIP_A2A_ROOT"),
    )


def surroundings() -> Surroundings:
    directory, named = None, os.environ.get("TREESHIP_CONFIG")
    with suppress(FileNotFoundError):
        directory = Path.cwd()
    return Surroundings(home_directory(), directory, _absolute(named) if named else None)


def home_directory() -> Path | None:
    """None for a process with no home that it can enter, as after dropping privileges."""
    home = os.path.expanduser("~")
    try:
        stamp_of(os.path.join(home, os.curdir))
    except PermissionError:
        return None
    return Path(home) if os.path.isabs(home) else None


def own_actor(given: str | None = None) -> str | None:
    return given or os.environ.get("TREESHIP_ACTOR")


def is_strict(given: bool | None = None) -> bool:
    """Whether a check that cannot run refuses."""
    return os.environ.get("TREESHIP_STRICT", "").strip() != "0" if given is None else given


def wants_colour() -> bool:
    return not os.environ.get("NO_COLOR")


def receiver_urls() -> list[str]:
    return (_secret("TREESHIP_A2A_NOTIFY") or "").split()


def webhook_secret() -> str | None:
    return _secret("TREESHIP_A2A_WEBHOOK_SECRET")


def gateway_secret() -> str | None:
    return _secret("TREESHIP_A2A_GATEWAY_SECRET")


def key_passphrase(given: str | None = None) -> str | None:
    return given or _secret("TREESHIP_A2A_PASSPHRASE")


def staleness_bound() -> float:
    text = os.environ.get("TREESHIP_A2A_STALENESS", "").strip()
    with suppress(ValueError):
        if 1 <= (seconds := float(text or DEFAULT_STALENESS)) <= 3600:
            return seconds
    raise InvalidInput(f"$TREESHIP_A2A_STALENESS is 1 to 3600 seconds, not {text!r}")


def host_name() -> str:
    return os.environ.get("TREESHIP_A2A_HOST") or gethostname()


def process_space() -> str:
    """The same text for two processes if, and only if, a pid means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # not Linux, so no containers to tell apart
        return gethostname()


def environment() -> Mapping[str, str]:
    """What a new process inherits."""
    return os.environ


def directory_in(variable: str, default: str) -> Path:
    """Another program's directory, which it lets this variable move."""
    return _absolute(os.environ.get(variable) or default)


def _secret(name: str) -> str | None:
    """An environment variable, or the mounted secret that `<name>_FILE` names."""
    if value := os.environ.get(name, "").strip():
        return value
    if file := os.environ.get(name + "_FILE"):
        try:
            value = Path(file).read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            # Not quoted: it may hold the secret itself by mistake.
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise InvalidInput(f"the file in ${name}_FILE cannot be read: {cause}") from None
        if not value:
            raise InvalidInput(f"${name}_FILE names an empty file, {file}")
    return value or None


def _absolute(path: PathArgument) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _default_directory() -> Path:
    named = os.environ.get("TREESHIP_A2A_HOME", "").strip()
    if named and not os.path.isabs(os.path.expanduser(named)):
        # Two processes started in different directories would obey different workspaces.
        raise InvalidInput(f"$TREESHIP_A2A_HOME must be an absolute path, not {named!r}")
    if not os.path.isabs(path := os.path.expanduser(named or "~/.treeship-a2a")):
        if _secret("TREESHIP_A2A_LEDGER") and _secret("TREESHIP_A2A_ROOT"):
            return _absolute("/.treeship-a2a")  # such a replica keeps nothing there
        raise InvalidInput("this process has no home directory: set $TREESHIP_A2A_HOME")
    return _absolute(path)
