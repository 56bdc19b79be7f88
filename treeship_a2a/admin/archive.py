"""Moving old sessions' refusals and activity out of the ledger, and checking where they went."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from treeship_a2a.admin.confirmation import await_gates
from treeship_a2a.admin.outcome import Outcome
from treeship_a2a.admin.sessions import list_sessions, package_records, pruned_sessions
from treeship_a2a.admin.terms import operator_name
from treeship_a2a.admin.verify import verify_file
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.records import ACTIVITY, BLOCKED, SESSION, Record
from treeship_a2a.core.state import pruned_by
from treeship_a2a.core.text import count, format_time
from treeship_a2a.errors import InvalidInput
from treeship_a2a.files import new_file, sync_directory
from treeship_a2a.ledger.base import Search

#: Told what is being done, and to how many records so far.
Progress = Callable[[str, int], None]

#: Rows dropped in one commit, and the seconds then left to gates.
_ROWS_AT_ONCE, _PAUSE = 1000, 0.002
_OTHER_SEAL = "does not end with the ledger's seal"


class _Damaged(Exception):
    """The ledger's own copy of a session does not verify."""


def prune(workspace: Workspace, age: float, archive: Path, progress: Progress) -> dict[str, Any]:
    """Each step can be cut short, and a later run takes it from there."""
    reader, cutoff = workspace.reader, format_time(max(time.time() - age, 0))
    old = [
        each for each in list_sessions(workspace) if each["seal"] and each["sealed_at"] <= cutoff
    ]
    seals = [reader.book.orders[each["seal"]] for each in old]
    seals = [
        seal
        for seal in seals
        if seal.session not in pruned_sessions(reader) or _has_rows(workspace, seal)
    ]
    workspace.writer.signing_key("lift")
    reader.ledger.drop_all_but_orders(range(0))  # a role that may not finds out now
    _prepare(archive)
    packages, kept = {}, []
    for seal in seals:
        try:
            packages[seal.id] = _store(workspace, seal, archive, progress)
        except _Damaged as damage:  # it cannot be mended, and must not end retention for good
            kept.append({"session": seal.session, "problem": str(damage)})
    seals = [seal for seal in seals if seal.id in packages]
    with workspace.writer.appending("lift") as pen:
        for seal in (seal for seal in seals if seal.session not in pruned_sessions(reader)):
            span = {"first": seal.seq - seal.payload["count"], "last": seal.seq}
            payload = {"action": "prune", "session": seal.session, "seal": seal.id, **span}
            pen.add(SESSION, payload, {"by": operator_name(None)})
    if pen.orders:  # a gate of version 0.1.0 would take a pruned tip for a rollback
        await_gates(reader, pen.orders[-1], 3.0)
    for seal in seals:
        span_of_rows = pruned_by(pruned_sessions(reader)[seal.session])
        for at in range(0, len(span_of_rows), _ROWS_AT_ONCE):
            reader.ledger.drop_all_but_orders(span_of_rows[at : at + _ROWS_AT_ONCE])
            progress(f"{seal.session}: dropped", at)
            time.sleep(_PAUSE)
    if seals:
        reader.ledger.reclaim()
    pruned = [
        {
            "session": seal.session,
            "records": seal.payload["count"] + 1,
            "package": str(packages[seal.id]),
        }
        for seal in seals
    ]
    return {"pruned": pruned, "kept": kept, "archive": str(archive)}


def check_archive(
    workspace: Workspace, outcome: Outcome, archive: Path, progress: Progress
) -> None:
    """Add to the `outcome` of verifying the ledger whether the archive holds all that it lacks."""
    pruned = pruned_sessions(workspace.reader)
    for session, order in pruned.items():
        if problem := _problem_with(
            workspace,
            _package_file(archive, session, order.payload["seal"]),
            order.payload["seal"],
            progress,
            outcome["unproven"],
        ):
            fault = {"problem": problem, "seq": order.seq, "record": order.id}
            outcome |= {"ok": False, "fault": fault, "proven": [], "unproven": []}
            return
    outcome["proven"].append(
        f"the archive holds the whole of {count(len(pruned), 'pruned session')}"
    )
    outcome["unproven"] = [each for each in outcome["unproven"] if "--archive" not in each]


def _package_file(archive: Path, session: str, seal_id: str) -> Path:
    second = _second_package_file(archive, session, seal_id)
    return second if second.exists() else archive / f"{Path(session).name}.cbor"


def _second_package_file(archive: Path, session: str, seal_id: str) -> Path:
    """For a session that was archived, and then reopened by a rollback and sealed again."""
    return archive / Path(f"{session}.{seal_id}.cbor").name


def _has_rows(workspace: Workspace, seal: Record) -> bool:
    search = Search(seal.seq - seal.payload["count"], seal.seq, [BLOCKED, ACTIVITY])
    return bool(workspace.reader.ledger.page(search, 1))


def _prepare(archive: Path) -> None:
    try:
        archive.mkdir(parents=True, exist_ok=True)
        sync_directory(archive.parent)
        for unfinished in archive.glob(".ssn_*.partial"):
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(
            f"{archive} cannot be written ({error.strerror}): nothing was pruned"
        ) from None


def _store(workspace: Workspace, seal: Record, archive: Path, progress: Progress) -> Path:
    def counted() -> Iterator[bytes]:
        for number, data in enumerate(package_records(workspace, seal)):
            if not number % _ROWS_AT_ONCE:
                progress(f"{seal.session}: exported", number)
            yield data

    path = _package_file(archive, seal.session, seal.id)
    is_whole_in_ledger = seal.session not in pruned_sessions(workspace.reader)
    try:
        if path.exists() or not is_whole_in_ledger:
            if (problem := _problem_with(workspace, path, seal.id, progress)) is None:
                return path
            if not is_whole_in_ledger or _OTHER_SEAL not in problem:
                raise InvalidInput(problem)
            path = _second_package_file(archive, seal.session, seal.id)
        with new_file(path, overwrite=False) as file:
            file.writelines(counted())
            file.flush()
            # Before it takes its name, as the archive is to hold nothing but good packages.
            if problem := _problem_with(workspace, Path(file.name), seal.id, progress):
                raise _Damaged(problem.removeprefix(f"in {file.name}, "))
    except InvalidInput as error:
        raise InvalidInput(f"{error}. Nothing was pruned") from None
    return path


def _problem_with(
    workspace: Workspace,
    path: Path,
    seal_id: str,
    progress: Progress,
    gaps: list[str] | None = None,
) -> str | None:
    try:
        with path.open("rb") as file:
            root = workspace.reader.config.root
            outcome = verify_file(file, root, lambda number: progress("checked", number))
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    if not outcome["ok"]:
        return f"in {path}, {outcome['fault']['problem']}"
    if gaps is not None:
        gaps += [
            f"{line} (in {path.name})"
            for line in outcome["unproven"]
            if line.startswith("all that ran") and ("lacks" in line or "counted" in line)
        ]
    is_same = outcome.get("timeline") and outcome["timeline"][-1]["id"] == seal_id
    return None if is_same else f"{path} {_OTHER_SEAL} {seal_id}"
