"""`verify` of a package through the command, start-up included, beside provedex's library call."""

import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import provedex
import psutil
from support.commands import COMMAND

from benchmarks.measure import add_refusals, command_time, compare, in_turns, report, seconds, span
from benchmarks.refusals import peer_records, peer_session
from treeship_a2a.admin.verify import verify_file

RECORDS = 100_000


def peak_memory(*words):
    """The command's time, and the most memory that it and its workers held together."""
    began, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([*COMMAND, *map(str, words)], **quiet)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children()]))
        time.sleep(0.1)
    assert process.returncode == 0
    return f"{span(time.perf_counter() - began)}, at most {peak / 1e6:.0f} MB"


def in_process(package, workspace):
    with package.open("rb") as file:
        assert verify_file(file, workspace.reader.config.root)["ok"]


def run(workspace):
    peer_records(peer_session("peer.ndjson"), RECORDS)
    peer = partial(seconds, lambda: provedex.verify_file(str(Path.home() / "peer.ndjson")))
    for records, actors in ((RECORDS, 50), (RECORDS, RECORDS), (10 * RECORDS, 50)):
        package, what = (
            Path(f"{records}-{actors}.cbor"),
            f"{records:,} records of {actors:,} actors",
        )
        add_refusals(workspace, records, actors)
        report(f"session close, {what}", peak_memory("session", "close", "--out", package))
        if records == RECORDS:
            call = partial(seconds, partial(in_process, package, workspace))
            command, called, theirs = in_turns(
                3, partial(command_time, "verify", package), call, peer
            )
            compare(f"verify, {what}, the call", called, theirs, faster=2.5)
            compare(f"verify, {what}, the command", command, theirs, faster=2.5)
            every = command_time("verify", package, "--every-signature")
            compare(f"verify --every-signature, {what}", every, theirs)
        report(f"verify, {what}", peak_memory("verify", package))
    report(
        "report, 100,000 records", peak_memory("report", f"{RECORDS}-50.cbor", "--out", "r.html")
    )
