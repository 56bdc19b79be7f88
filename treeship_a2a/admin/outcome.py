"""Saying what an audit has and has not proven."""

from collections.abc import Iterator
from typing import Any

from treeship_a2a.core.audit import Audit, Fault
from treeship_a2a.core.ed25519 import format_public_key
from treeship_a2a.core.reports import HEARSAY
from treeship_a2a.core.text import count

Outcome = dict[str, Any]

NO_GAP = "each record chains onto the one before, with no gap"
_LIMITS = (
    "that work which passed no gate was stopped, or that a gate recorded every refusal; "
    "times and operators' names are their signers' word"
)


def bare_outcome(subject: str, root: bytes | None, fault: Fault | None) -> Outcome:
    return {
        "ok": fault is None,
        "subject": subject,
        "root": format_public_key(root) if root else None,
        "fault": fault and {"problem": str(fault), "seq": fault.seq, "record": fault.record},
        "proven": [],
        "unproven": [],
    }


def outcome_of(subject: str, audit: Audit, fault: Fault | None) -> Outcome:
    findings = audit.findings
    outcome = bare_outcome(subject, audit.book.keyring.root, fault)
    if fault is None:
        checked = f"{audit.records - findings.vouched} signatures were checked"
        vouched = f"they vouch for every byte of the other {count(findings.vouched, 'refusal')}"
        outcome["proven"] = [
            f"all {audit.records} records are signed under this root, by keys with the right",
            f"{checked}, and {vouched}" if findings.vouched else checked,
            NO_GAP,
            "each refusal under a ledger halt cites one that covered it, as its gate knew then",
        ]
        if checked_tasks := audit.activity.tasks - audit.activity.unchecked:
            tasks = count(checked_tasks, "logged task")
            outcome["proven"].append(
                f"no gate started any of {tasks} under a halt that it had applied"
            )
        outcome["unproven"] = [*_caveats(audit), *audit.activity.caveats(), _LIMITS]
    session = audit.start.session if audit.start else None
    signatures = {"checked": audit.records - findings.vouched, "vouched_for": findings.vouched}
    totals = {"records": audit.records, "signatures": signatures, "session": session}
    return {**outcome, **totals, **findings.to_json(), "activity": audit.activity.to_json()}


def _caveats(audit: Audit) -> Iterator[str]:
    findings = audit.findings
    if findings.vouched:
        yield "that each refusal which was vouched for also verifies alone (--every-signature)"
    for source, number in findings.attested.items():
        refusals = count(number, "refusal")
        yield f"the halt behind {refusals}: it is from {source}, attested by the gate alone"
    if findings.summarised:
        yield f"{count(findings.summarised, 'refusal')} with no receipt, known only as a count"
    if findings.ignored_cancellations:
        tasks = count(findings.ignored_cancellations, "task")
        yield f"that {tasks} stopped, where the receipt names survivors or the work finished first"
    if findings.reported:
        yield f"that {count(findings.reported, 'task')} behind a proxy ended, which is {HEARSAY}"
    if findings.unaccounted:
        yield f"that the threads and subprocesses of {count(findings.unaccounted, 'task')} ended"
    for what, number in findings.not_understood.items():
        yield f"the meaning of {count(number, 'record')}, chained and signed: {what}"
    for halt in audit.book.issued.values():
        key = audit.book.keyring.keys[audit.book.orders[halt.id].kid]
        if key.retirement and audit.book.orders[halt.id].digest not in key.valid_orders:
            yield (
                f"that the halt {halt.id} was signed before its key {key.id} was retired: the "
                "retirement does not list it, and it counts only as another key put it in the chain"
            )
    for recovery in audit.recoveries:
        yield f"what was lost before record {recovery.seq}: the ledger had been rolled back"
    if audit.seal and audit.seal.payload.get("written_off"):
        yield f"what the orders said that the seal at record {audit.seal.seq} wrote off"
