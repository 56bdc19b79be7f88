"""Beside Microsoft's agent-governance-toolkit-core, which runs in an environment of its own.

It guarantees less: its revocations are one process's dict, and its log is checked by HMAC.
"""

import subprocess
from functools import partial
from pathlib import Path

from run import environment

from benchmarks.check import per_call
from benchmarks.measure import add_halts, add_refusals, command_time, compare, in_turns
from treeship_a2a import Gate

RECORDS = 100_000
PEER = f"""
import os, sys, timeit
from agentmesh.governance.audit import AuditEntry
from agentmesh.governance.audit_backends import FileAuditSink, HashChainVerifier
from agentmesh.identity.revocation import RevocationList

if sys.argv[1] == "check":
    revoked = RevocationList()
    revoked.revoke("agent://halted", "r")
    is_revoked = revoked.is_revoked
    print(timeit.timeit("is_revoked('agent://a')", number=10**6, globals=globals()) / 10**6)
else:
    if not os.path.exists("peer.jsonl"):
        entry = dict(event_type="blocked", agent_did="agent://flood/1", action="send")
        entries = [AuditEntry(**entry) for _ in range({RECORDS})]
        FileAuditSink("peer.jsonl", b"k").write_batch(entries)

    def verify():
        assert HashChainVerifier().verify_file("peer.jsonl", b"k")[0]

    print(timeit.timeit(verify, number=1))
"""


def run(workspace):
    python = environment(".venv-toolkit", "agent-governance-toolkit-core==5.0.0")

    def peer(work):
        return float(subprocess.check_output([python, "-Wignore", "-c", PEER, work]))

    add_halts(workspace, ["agent://halted"])
    ours = partial(per_call, Gate().check, ["agent://a"] * 200_000)
    compare("Gate.check, beside is_revoked", *in_turns(3, ours, partial(peer, "check")))
    add_refusals(workspace, RECORDS)
    command_time("session", "close", "--out", package := Path("flood.cbor"))
    ours = partial(command_time, "verify", package)
    compare("verify, beside verify_file", *in_turns(3, ours, partial(peer, "verify")))
