"""The PreToolUse hook of Claude Code and Codex.

Both hosts go ahead unless it exits 2 with a reason on stderr, so every failure has to end that
way, and before the host's own timeout. What needs other libraries is imported in that guard.
"""

import gc
import json
import os
import threading
import time
from contextlib import suppress
from hashlib import sha256
from typing import NoReturn

from treeship_a2a.settings import is_strict, locate, own_actor
lazy from treeship_a2a.core.actors import Actors, uris_of
lazy from treeship_a2a.core.receipts import Verdict
lazy from treeship_a2a.core.text import printable
lazy from treeship_a2a.gate.once import SingleCheck, explain

DEFAULT_ACTOR = "agent://claude-code"
#: Seconds. An installed hook gives the host a longer timeout than this.
DEADLINE = 5.0
_ALLOW, _BLOCK = 0, 2
_OPTIONS = ("--actor", "--workspace", "--key-file")
_STDIN_KEPT = 16 << 20
_STDIN_PATIENCE = 0.5


def run_hook(arguments: list[str]) -> NoReturn:
    gc.disable()  # it would only slow a process this short
    call = _Call()
    # The main thread only keeps the time, so nothing that the check waits on can hold it.
    worker = threading.Thread(target=call.check, args=(arguments,), daemon=True)
    try:
        worker.start()
        worker.join(DEADLINE)
    except BaseException as error:
        call.failure = repr(error)
    code, message = call.outcome()
    with suppress(OSError):
        if message:
            os.write(2, message.encode(errors="replace") + b"\n")
    os._exit(code)


class _Call:
    def __init__(self) -> None:
        self.failure: str | None = f"it did not finish within {DEADLINE:g} seconds"
        self._refusal: str | None = None
        self._receipt: str | None = None
        self._stdin = bytearray()

    def outcome(self) -> tuple[int, str | None]:
        if self._refusal:
            evidence = (
                f"Receipt {self._receipt}." if self._receipt else f"No receipt: {self.failure}."
            )
            return _BLOCK, f"{self._refusal}\nEvery tool call is blocked: stop work. {evidence}"
        if self.failure is None:
            return _ALLOW, None
        if not is_strict():
            return (
                _ALLOW,
                f"treeship-a2a: going ahead unchecked (TREESHIP_STRICT=0): {self.failure}",
            )
        return _BLOCK, f"unavailable (retry): the halt check cannot run: {self.failure}"

    def check(self, arguments: list[str]) -> None:
        try:
            self.failure = self._check(_parse_options(arguments))
        except BaseException as error:
            self.failure = ascii(str(error) or type(error).__name__)[1:-1]

    def _check(self, options: dict[str, str]) -> str | None:
        """Judge the call, and return why that was not possible, if it was not."""
        # A host that cannot write all of its input may count the hook as failed, and go ahead.
        reader = threading.Thread(target=self._drain_stdin, daemon=True)
        reader.start()
        stdin_due = time.monotonic() + _STDIN_PATIENCE

        actors = Actors(uris_of(options.get("--actor")) or uris_of(own_actor()) or (DEFAULT_ACTOR,))
        location = locate(options.get("--workspace"), options.get("--key-file"))
        check = SingleCheck(location, actors, "task")
        if isinstance(decision := check.decide(), Verdict):
            self._refusal = explain(decision.halt, decision.actor)
        reader.join(max(stdin_due - time.monotonic(), 0.05))
        if isinstance(decision, Verdict):
            self._receipt = check.refuse(decision, "tool", self._details()).receipt_id
            return None
        return printable(decision.args[0]) if decision else None

    def _drain_stdin(self) -> None:
        with suppress(OSError):
            while chunk := os.read(0, 1 << 16):
                if len(self._stdin) < _STDIN_KEPT:
                    self._stdin += chunk

    def _details(self) -> dict[str, str]:
        """What the receipt says of the call. Never its input, and never the verdict."""
        data = bytes(self._stdin)
        details = {"request_digest": "sha256:" + sha256(data).hexdigest()}
        names = {"tool": "tool_name", "message_id": "tool_use_id", "task_id": "session_id"}
        with suppress(ValueError, RecursionError, AttributeError):
            fields = json.loads(data)
            details |= {ours: fields[n] for ours, n in names.items() if type(fields.get(n)) is str}
        return details


def _parse_options(arguments: list[str]) -> dict[str, str]:
    options, words = {}, iter(arguments)
    for word in words:
        name, has_value, value = word.partition("=")
        if name not in _OPTIONS or not (value := value if has_value else next(words, "")):
            raise ValueError(f"bad argument {word!r}: the hook takes {', '.join(_OPTIONS)}")
        options[name] = value
    return options
