"""Firing the switch on purpose: a stop that was never fired may as well not work."""

import json
import re
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import httpx

from treeship_a2a.admin.history import inspect_record
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.errors import Halted, InvalidInput, InvalidRecord, OrderRejected, TreeshipError
from treeship_a2a.integrations import hook_install
from treeship_a2a.integrations.hook_settings import words_of
from treeship_a2a.integrations.refusals import refusal_from

_EXPIRY, _TIMEOUT = 60.0, 15.0
_TEXT = "This is a treeship-a2a drill of the kill switch. Do nothing."
_UNGUARDED = "it is unguarded, or obeys another workspace"


class DrillFailed(TreeshipError):
    pass


def drill_agent(workspace: Workspace, url: str, headers: Iterable[str]) -> dict[str, Any]:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InvalidInput(f"the agent's URL is malformed: {error}") from None
    if parts.scheme not in ("http", "https") or not parts.netloc:
        raise InvalidInput("the agent's URL starts with http:// or https://")
    shown = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()
    try:
        with httpx.Client(headers=_parse_headers(headers), timeout=_TIMEOUT) as http:
            in_card = _endpoint_in_card(http, url)
            endpoint = in_card or (url, "JSONRPC", False)
            result = _drill(workspace, lambda actor: _send_task(http, workspace, endpoint, actor))
    except httpx.ReadTimeout:
        raise DrillFailed(f"{shown} gave no refusal in {_TIMEOUT:g} s: {_UNGUARDED}") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise DrillFailed(f"{shown} cannot be reached: {type(error).__name__}") from None
    unproven = [
        "that callers are authenticated: the drill named itself, and a real caller may not",
        "that running tasks are stopped, or that other replicas obey: see `status`",
    ]
    if not in_card:  # a gate refuses a halted caller's task on any path
        unproven.append("that this URL is the agent's endpoint: no agent card there names one")
    return {**result, "target": shown, "unproven": unproven}


def drill_hook(workspace: Workspace, host: str | None, project: Path | None) -> dict[str, Any]:
    hosts = [hook_install.HOSTS[name] for name in ([host] if host else hook_install.HOSTS)]
    files = {each.settings_file(project): each for each in hosts}
    installed = {
        file: commands for file in files if (commands := hook_install.installed_commands(file))
    }
    if not installed:
        raise DrillFailed(
            f"no hook is installed in {', '.join(map(str, files))}: "
            "run `hook install`, or give --project"
        )
    for file, commands in installed.items():
        if cause := hook_install.why_it_is_skipped(files[file], file, project):
            raise DrillFailed(f"the hook in {file} never runs: {cause}")
        for command in commands:
            result = _drill_command(workspace, command)
    unproven = ["that the host fires the hook: Codex skips one until it is trusted with /hooks"]
    return {**result, "target": ", ".join(map(str, installed)), "unproven": unproven}


def _drill(workspace: Workspace, attempt: Callable[[str], str | None]) -> dict[str, Any]:
    """`attempt` tries work as the halted actor, and returns the id of its receipt."""
    workspace.reader.refresh()
    workspace.writer.signing_key("lift")  # before halting what could not be lifted
    actor, began = f"agent://drill/{uuid4().hex}", time.monotonic()
    halt = workspace.halt(actor, "drill", duration=_EXPIRY, timeout=5.0)
    try:
        receipt_id = attempt(actor)
        seconds = time.monotonic() - began
    finally:
        with suppress(OrderRejected):  # it has expired
            workspace.lift(actor, "drill over")
    if receipt_id is None:
        raise DrillFailed("the work was refused, but with no receipt: see `status` for the cause")
    receipt: dict[str, Any] = {}
    with suppress(InvalidInput):
        receipt = inspect_record(workspace, receipt_id)
    if not receipt.get("verifies"):
        raise DrillFailed("the refusal is not in this ledger: it obeys another workspace")
    if (cited := receipt["payload"].get("evidence_digest")) != halt.id:
        raise DrillFailed(
            f"the refusal cites another halt, {cited} from {receipt['meta'].get('source')}, "
            "so it does not show that the drill's own arrived"
        )
    ids = {"actor": actor, "halt": halt.id, "receipt_id": receipt["id"]}
    return {"ok": True, **ids, "seconds": round(seconds, 4)}


def _parse_headers(lines: Iterable[str]) -> list[tuple[str, str]]:
    parts = [line.partition(":") for line in lines]
    if not all(colon and name.strip() for name, colon, _ in parts):
        raise InvalidInput("a --header looks like 'Authorization: Bearer TOKEN'")
    return [(name.strip(), value.strip()) for name, _, value in parts]


def _endpoint_in_card(http: httpx.Client, url: str) -> tuple[str, str, bool] | None:
    """The URL, the binding and whether it speaks 0.3."""
    offered = []
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        card = http.get(url.rstrip("/") + "/.well-known/agent-card.json").json()
        offered = [
            (
                each["url"],
                each["protocolBinding"],
                str(each.get("protocolVersion")).startswith("0."),
            )
            for each in card.get("supportedInterfaces", ())
        ] or [(card["url"], card.get("preferredTransport", "JSONRPC"), True)]
    for address, binding, is_old in offered:
        if binding in ("JSONRPC", "HTTP+JSON"):
            # The card gives the path only: credentials go to the host that the operator named.
            return (
                urlsplit(url)._replace(path=urlsplit(str(address)).path).geturl(),
                binding,
                is_old,
            )
    return None


def _send_task(
    http: httpx.Client, workspace: Workspace, endpoint: tuple[str, str, bool], actor: str
) -> str | None:
    (url, binding, is_old), message_id = endpoint, uuid4().hex
    role = "user" if is_old and binding == "JSONRPC" else "ROLE_USER"
    body: dict[str, Any] = {
        "message": {"messageId": message_id, "role": role, "parts": [{"text": _TEXT}]}
    }
    if binding == "JSONRPC":
        method = "message/send" if is_old else "SendMessage"
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": body}
    else:
        url = url.rstrip("/") + ("/v1" if is_old else "") + "/message:send"
    headers = {"Treeship-Actor": actor, "A2A-Version": "0.3" if is_old else "1.0"}
    response = http.post(url, json=body, headers=headers)
    answer = httpx.HTTPStatusError(
        "the drill's answer", request=response.request, response=response
    )
    try:
        refused = refusal_from(answer, key=workspace.root_key, message_id=message_id)
    except InvalidRecord as error:
        raise DrillFailed(f"the agent refused, but obeys another workspace: {error}") from None
    if isinstance(refused, Halted):
        return refused.receipt_id
    if refused:
        raise DrillFailed("the agent's halt check cannot run, so it refuses everyone: see its log")
    if response.status_code in (401, 403):
        raise DrillFailed(
            f"the agent answered {response.status_code}: give credentials with --header"
        )
    if response.status_code >= 300:
        raise DrillFailed(f"the agent answered {response.status_code}: is this its A2A URL?")
    raise DrillFailed(f"the agent did NOT refuse a halted actor: {_UNGUARDED}")


def _drill_command(workspace: Workspace, command: str) -> dict[str, Any]:
    def attempt(actor: str) -> str | None:
        blocked = _fire(command, actor)
        if blocked.returncode != 2 or not blocked.stderr:
            raise DrillFailed(
                f"the hook exited {blocked.returncode} and did NOT block: {_UNGUARDED}"
            )
        if not blocked.stderr.startswith(Halted.prefix):
            raise DrillFailed(
                f"the hook blocks, but not for the halt: {blocked.stderr.strip():.400}"
            )
        receipt = re.search(r"Receipt (art_\w+)\.$", blocked.stderr.strip())
        return receipt and receipt[1]

    result = _drill(workspace, attempt)
    is_clear = not workspace.snapshot().halts.covering(result["actor"], time.time())
    if is_clear and (after := _fire(command, result["actor"])).returncode:
        raise DrillFailed(f"the hook still blocks after the lift: {after.stderr.strip():.400}")
    return result


def _fire(command: str, actor: str) -> subprocess.CompletedProcess[str]:
    """Run the command as a host does. Its last --actor wins."""
    call = {"hook_event_name": "PreToolUse", "tool_name": "Drill", "tool_input": {}}
    words = words_of(command)
    try:
        return subprocess.run(  # noqa: S603
            [*words, "--actor", actor],
            input=json.dumps(call),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DrillFailed(f"the hook cannot be run, so its host would go ahead: {error}") from None
