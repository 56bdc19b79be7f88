"""Reading ledgers, and doing to them what accidents and intruders do."""

import asyncio
import os
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

from support.commands import output_of, python
from treeship_a2a import Gate, Halted
from treeship_a2a.admin.verify import verify_ledger
from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.records import ORDER_KINDS, decode_record, encode_body, sign_body
from treeship_a2a.ledger.base import Row, Search, searchable_columns


def records(workspace, kind=None):
    rows = workspace.reader.ledger.rows(Search(kinds=[kind] if kind else []))
    return [decode_record(row.record) for row in rows]


def refusals(workspace):
    return records(workspace, "blocked.v1")


def audit(workspace):
    return verify_ledger(workspace)


async def refusal(gate, actor):
    try:
        await gate.admit(actor)
    except Halted as halted:
        return halted
    raise AssertionError(f"{actor} was admitted")


def refuse(actor, times=1, gate=None):
    """Have a gate refuse `actor`, and return the errors."""

    async def all_at_once():
        return await asyncio.gather(*(refusal(used, actor) for _ in range(times)))

    used = gate or Gate()
    with ThreadPoolExecutor(1) as thread:  # the caller's may be running a loop already
        errors = thread.submit(asyncio.run, all_at_once()).result()
    if gate is None:
        used.close()
    return errors


def sql(workspace, statement, *parameters):
    """Run a statement that is written as for SQLite."""
    ledger, numbers = workspace.reader.ledger, count(1)
    text = statement.replace(" records ", f" {ledger.table} ")
    text = re.sub(r"\?", lambda _: f"{ledger.mark}{next(numbers)}", text)
    with workspace.reader.ledger.transaction(announce=True) as query:
        return query(text, parameters)


def new_key():
    return SigningKey(os.urandom(32))


def sign_record(key, fields):
    return decode_record(sign_body(key, encode_body(key.id, fields)))


def row_of(record):
    return Row(*searchable_columns(record.id, record._asdict()), record.encode())


def forge(workspace, key, kind, payload, meta=None, /, *, store=True, **overrides):
    """Sign a record at the head with any key, bypassing every check that the writer makes."""
    head = records(workspace)[-1]
    fields = {
        "kind": kind,
        "workspace": head.workspace,
        "seq": head.seq + 1,
        "parent": head.digest,
        "prev_order": head.digest if head.kind in ORDER_KINDS else head.prev_order,
        "session": head.session,
        "timestamp": head.timestamp,
        "system": head.system,
        "payload": payload,
        "meta": meta or {},
    }
    record = sign_record(key, {**fields, **overrides})
    if store:
        with workspace.reader.ledger.transaction(announce=True) as query:
            workspace.reader.ledger.insert(query, [row_of(record)])
    return record


def halt_payload(actor, **more):
    return {"schema": "halt.v1", "action": "halt", "actor": actor, "issued_at": "now", **more}


def lift_payload(halt):
    return halt_payload(halt.actor, action="lift", halt=halt.id)


def own_key(workspace):
    return workspace.writer.key_file.load()


def back_up(workspace, copy):
    with (
        closing(sqlite3.connect(workspace.location.ledger_file)) as live,
        closing(sqlite3.connect(copy)) as backup,
    ):
        live.backup(backup)
    return copy


def overwrite_ledger(workspace, source, *, in_place=False):
    """From another process: closing the file here would drop this one's locks on it."""
    script = """
        import os, shutil, sys
        source, ledger, in_place = sys.argv[1:]
        shutil.copyfile(source, ledger if in_place == "True" else ledger + ".new")
        for suffix in ("-wal", "-shm"):
            if os.path.exists(ledger + suffix):
                os.unlink(ledger + suffix)
        if in_place != "True":
            os.replace(ledger + ".new", ledger)
    """
    output_of(python(script, source, workspace.location.ledger_file, in_place))
