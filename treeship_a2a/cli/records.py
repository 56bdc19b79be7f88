"""`log` and `show`."""

import json
import sys
from typing import Any

import click

from treeship_a2a.admin.history import inspect_record, read_log, time_bound
from treeship_a2a.cli.common import FAILED, Invocation, fields, invoked
from treeship_a2a.core.actors import uris_of
from treeship_a2a.core.records import ACTIVITY, BLOCKED, ORDER_KINDS
from treeship_a2a.core.text import printable

_KINDS = sorted({ACTIVITY, BLOCKED, *ORDER_KINDS})


@click.command()
@click.option("--after-seq", type=click.IntRange(-1, 2**62), default=-1, help="Only later records.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice([*_KINDS, *(kind.removesuffix(".v1") for kind in _KINDS)]),
    metavar="KIND",
    help=f"One of {', '.join(_KINDS)}. Repeatable. Default: all but activity.",
)
@click.option("--actor", help="A URI, or a prefix like 'agent://acme/*'.")
@click.option("--since", metavar="TIME", help="A time with its zone, or so long ago, as 2h.")
@click.option("--until", metavar="TIME", help="As --since.")
@click.option("--tail", type=click.IntRange(0, 100_000), metavar="N", help="Only the last N.")
@click.option("--follow", "-f", "following", is_flag=True, help="Keep printing new records.")
@invoked
def log(invocation: Invocation, following: bool, **filters: Any) -> None:
    """Print the ledger's records, oldest first. It does not verify them."""
    records = read_log(
        invocation.open(),
        following=following,
        tail=filters["tail"],
        after_seq=filters["after_seq"],
        kinds=[kind.removesuffix(".v1") + ".v1" for kind in filters["kinds"]],
        actor=filters["actor"] if filters["actor"] in ("*", None) else _as_uri(filters["actor"]),
        skips_activity=not filters["kinds"],
        since=time_bound(filters["since"]),
        until=time_bound(filters["until"]),
    )
    for record in records:
        if record is None:
            sys.stdout.flush()
        else:
            line = json.dumps(record) if invocation.as_json else printable(_summary(record))
            sys.stdout.write(line + "\n")


@click.command()
@click.argument("record_id", metavar="ID")
@invoked
def show(invocation: Invocation, record_id: str) -> None:
    """Show one record, by its id or position, and whether it verifies."""
    record = inspect_record(invocation.open(), record_id)
    verdict = "verifies" if record["verifies"] else f"DOES NOT VERIFY: {record['problem']}"
    lines = [f"{record['id']} {verdict}"]
    lines += fields(
        **{name: record.get(name) for name in ("seq", "kind", "timestamp", "session", "kid")}
    )
    for part in ("payload", "meta"):
        lines += [part, *(f"  {name}: {value}" for name, value in record.get(part, {}).items())]
    invocation.report(record, [*lines, "record", f"  {record.get('record')}"])
    if not record["verifies"]:
        sys.exit(FAILED)


def _as_uri(actor: str) -> str | None:
    return next(iter(uris_of(actor)), None)


def _summary(record: dict[str, Any]) -> str:
    if "damaged" in record:
        return f"{record['seq']:>6}  {record['id']}  DAMAGED: {record['damaged']}"
    payload, meta = record["payload"], record["meta"]
    if record["kind"] == BLOCKED:
        times = f" {meta['count']} times" if "count" in meta else ""
        halted = record["halt"]["actor"] if record["halt"] else meta.get("source")
        what = f"refused {record['refused']} ({record['trust']}){times} at {record['at']}"
        what += f", under the halt of {halted}" if record["halt"] else f", under {halted}"
    elif record["kind"] == ACTIVITY:
        what = f"batch {payload.get('number')} of {payload.get('host')}: see `tasks --since`"
    else:
        words = [
            payload.get("action"),
            payload.get("actor") or payload.get("name") or payload.get("key_id"),
            meta.get("by") and f"by {meta['by']} (key {record['key_name'] or record['kid']})",
            payload.get("reason") and f"({payload['reason']})",
        ]
        what = " ".join(str(word) for word in words if word)
    return (
        f"{record['seq']:>6}  {record['timestamp']}  {record['id']}  {record['kind']:<10}  {what}"
    )
