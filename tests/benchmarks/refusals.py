"""Signed, chained, synced refusals through `Gate.admit`, beside provedex."""

import asyncio
from functools import partial
from itertools import count
from pathlib import Path

import provedex
from support.ledgers import refusal

from benchmarks.measure import compare, each_ledger, in_turns, seconds
from treeship_a2a import Gate

RECORDS = 1920
_names = count()


def peer_session(name):
    keypair, path = provedex.SigningKeypair.generate(), str(Path.home() / name)
    return provedex.Session.open(keypair=keypair, ledger_path=path, session_id="s")


def peer_records(session, number):
    for _ in range(number):
        session.record(
            provedex.events.tool_called(tool_name="t", args_sha256="0" * 64, args_redacted={})
        )


def ours(gate, at_once):
    actor = f"agent://flood/{next(_names)}"

    async def caller():
        for _ in range(RECORDS // at_once):
            assert (await refusal(gate, actor)).receipt

    async def callers():
        await asyncio.gather(*(caller() for _ in range(at_once)))

    return seconds(lambda: asyncio.run(callers())) / RECORDS


def run(workspace):
    session = peer_session("peer.ndjson")
    for ledger, each in each_ledger(workspace):
        each.halt("agent://flood/*")
        gate = Gate(each)
        for at_once in (64, 1):
            times = in_turns(
                15 if at_once > 1 else 3,
                partial(ours, gate, at_once),
                lambda: seconds(lambda: peer_records(session, RECORDS)) / RECORDS,
            )
            compare(f"{ledger}, {at_once} at once", *times, faster=2 if at_once > 1 else None)
        gate.close()
