"""Verifying a ledger, a package or a receipt, and saying what that does and does not prove."""

import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack
from io import BytesIO
from typing import Any, BinaryIO

from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.audit import Audit, Fault
from treeship_a2a.core.ed25519 import KEY_SIZE, format_public_key
from treeship_a2a.core.halts import LEDGER
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.receipts import MAX_COMMIT, VOUCHES, decode_receipt, verify_receipt
from treeship_a2a.core.records import (
    BLOCKED,
    MAX_RECORD_BYTES,
    SIGN1_TAG,
    Record,
    decode_record,
    read_records,
)
from treeship_a2a.core.state import UNCHAINED, OrderBook, is_unchained
from treeship_a2a.core.stretches import Single, Stretch, examine
from treeship_a2a.core.text import count, to_json
from treeship_a2a.errors import InvalidRecord, WorkspaceError
from treeship_a2a.ledger.base import Search
from treeship_a2a.ledger.reader import Reader

Outcome = dict[str, Any]
#: Told how many records have been checked so far.
Progress = Callable[[int], None]

_BATCH_RECORDS = 2000
_BATCH_BYTES = 2 << 20
_VOUCHES = VOUCHES.encode()
_UNPINNED = "the signer is unproven: give the workspace's root public key with --key"
_OTHER_ROOT = (
    "The file starts from another root key: it is not this workspace's, or the key given is not "
    "the `root` that `keys show` prints"
)
_LIMITS = (
    "that work which passed no gate was stopped, or that a gate recorded every refusal; "
    "times and operators' names are their signers' word"
)


def verify_file(
    file: BinaryIO,
    root: bytes | None,
    progress: Progress | None = None,
    *,
    every_signature: bool = False,
) -> Outcome:
    """Verify a package, or a single receipt as CBOR or text. Without `root`, never `ok`."""
    head = file.read(2 * MAX_RECORD_BYTES + 1)
    try:
        if decode_receipt(head).kind == BLOCKED:
            return _verify_one(head, root)
    except InvalidRecord as error:
        if head and head[:1] != SIGN1_TAG:
            problem = f"the file is neither a package from `session close` nor a receipt: {error}"
            return _verdict("receipt", root, Fault(problem))
    claimed = _claimed_root(head)
    audit = Audit(Keyring(root or claimed or bytes(KEY_SIZE)), is_package=True)
    fault = _run(audit, read_records(file, head), progress, every_signature)
    if not fault and not root:
        fault = Fault(_UNPINNED)
    elif fault and root and claimed not in (root, None):
        fault.args = (f"{fault}. {_OTHER_ROOT}",)
    outcome = _outcome("package", audit, fault)
    if not fault:
        outcome["proven"].append(f"the seal closes {outcome['session']}: no record is missing")
        outcome["unproven"].append("that no key was retired after the seal")
    return outcome


def verify_ledger(
    workspace: Workspace,
    root: bytes | None = None,
    kept: Iterable[BinaryIO] = (),
    progress: Progress | None = None,
    *,
    every_signature: bool = False,
) -> Outcome:
    """Verify the whole ledger, and that it still holds the receipts or seals in `kept`."""
    reader = workspace.reader
    audit = Audit(Keyring(root or reader.config.root, reader.config.workspace_id), is_package=False)
    fault = _run(
        audit, (row.record for row in reader.ledger.rows(Search())), progress, every_signature
    )
    witnesses = []
    if not fault:
        try:
            _check_no_loss(reader, audit)
            witnesses = [_check_holds(reader, file) for file in kept]
        except Fault as error:
            fault = error
    outcome = _outcome("ledger", audit, fault)
    if not fault:
        outcome["proven"] += [f"it holds record {each.seq} ({each.id})" for each in witnesses]
        outcome["unproven"] += [
            f"the place of the halt {each.id}, which stands and has yet to join the chain, as "
            f"{each.meta.get(UNCHAINED)}"
            for each in reader.book.loose.copy().values()
        ]
        sealed = f"past its last seal, record {audit.seal.seq}" if audit.seal else "until sealed"
        outcome["unproven"].append(
            f"that nothing was cut from the end: the ledger is open {sealed}, and only a "
            "receipt or seal kept elsewhere can show a lost tail (--against)"
        )
    return outcome


def _run(
    audit: Audit, records: Iterable[bytes], progress: Progress | None, every_signature: bool
) -> Fault | None:
    try:
        for items in _examine_in_parallel(audit.book.keyring, records, every_signature):
            for item in items:
                audit.take(item)
            if progress:
                progress(audit.records)
        audit.finish()
    except Fault as fault:
        return fault
    except (InvalidRecord, WorkspaceError) as error:
        return audit.fault_at_next(str(error))
    return None


def _examine_in_parallel(
    keyring: Keyring, records: Iterable[bytes], every_signature: bool
) -> Iterator[list[Stretch | Single]]:
    """Examine batches on every core, a few ahead of the audit, and yield them in order."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    pending: deque[futures.Future[list[Stretch | Single]]] = deque()
    pool = None
    with ExitStack() as stack:
        try:
            for number, batch in enumerate(_batches(records)):
                keys = {key.id: key.public for key in keyring.keys.values()}
                # The first holds the keys, and a short file is done before a pool could start.
                if number < 2 or cores == 1:
                    yield examine(batch, keys, every_signature)
                    continue
                if pool is None:
                    # Windows allows 61. Workers make no cycles, so collecting is wasted.
                    pool = futures.ProcessPoolExecutor(min(cores, 61), initializer=gc.disable)
                    stack.callback(pool.shutdown, cancel_futures=True)
                pending.append(pool.submit(examine, batch, keys, every_signature))
                if len(pending) > 2 * cores:
                    yield pending.popleft().result()
        except InvalidRecord:  # what comes before an unreadable record may hold an earlier fault
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)


def _batches(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size, limit = 0, 64
    try:
        for data in records:
            batch.append(data)
            size += len(data)
            # A commit cut in two would have its first part checked signature by signature.
            is_full = len(batch) >= limit and (_VOUCHES in data or len(batch) >= limit + MAX_COMMIT)
            if is_full or size >= _BATCH_BYTES:
                yield batch
                batch, size, limit = [], 0, min(4 * limit, _BATCH_RECORDS)
    except InvalidRecord:
        yield batch
        raise
    yield batch


def _claimed_root(head: bytes) -> bytes | None:
    """The key that a package says is its root, good only for checking it against itself."""
    try:
        first = decode_record(next(read_records(BytesIO(head)), b""))
    except InvalidRecord:
        return None
    public = first.payload.get("public_key")
    return public if isinstance(public, bytes) else None


def _check_no_loss(reader: Reader, audit: Audit) -> None:
    with reader.lock:
        reader.refresh()
        reader.read_ledger()  # a marker can be seen just before its row
        for order in reader.book.loose.values():
            if not is_unchained(order):
                raise Fault(
                    f"a marker holds {order.id}, which the ledger lacks: it was rolled back"
                )
        for order in audit.book.orders.values():
            if order.digest not in reader.follower.held:
                raise Fault("it is filed under another kind, so gates miss it", order.seq, order.id)
    for recovery in audit.recoveries:
        if audit.start and recovery.seq > audit.start.seq:
            problem = (
                "records were lost before it, as in a rollback; `session close` acknowledges it"
            )
            raise Fault(problem, recovery.seq, recovery.id)


def _check_holds(reader: Reader, file: BinaryIO) -> Record:
    """Check that the ledger holds a kept receipt or seal, or the seal that ends a package."""
    head = file.read(2 * MAX_RECORD_BYTES + 1)
    book = OrderBook(Keyring(reader.config.root, reader.keyring.workspace))
    for key in reader.keyring.keys.values():
        book.keyring.keys[key.id] = key._replace(retirement=None)
    try:
        try:
            record = decode_receipt(head)
        except InvalidRecord:
            (last,) = deque(read_records(file, head), maxlen=1) or [b""]
            record = decode_record(last)
        book.accept_credentials(record)
        book.keyring.signer_of(record)
    except InvalidRecord as error:
        raise Fault(f"the kept receipt or seal does not verify: {error}") from None
    rows = reader.ledger.page(Search(after_seq=record.seq - 1, before_seq=record.seq + 1), 1)
    if not rows or decode_record(rows[0].record).id != record.id:
        raise Fault("the ledger has lost it: its tail was cut or rewritten", record.seq, record.id)
    return record


def _verify_one(data: bytes, root: bytes | None) -> Outcome:
    if root is None:
        return _verdict("receipt", root, Fault(_UNPINNED))
    try:
        receipt = verify_receipt(data, format_public_key(root))
    except InvalidRecord as error:
        return _verdict("receipt", root, Fault(str(error)))
    outcome = _verdict("receipt", root, None)
    outcome["proven"].append(f"{receipt.kid}, enrolled under this root, signed the refusal")
    outcome["unproven"] += [
        "key retirement is unchecked: a receipt alone cannot show that its key was never retired",
        "that the halt it cites covered the actor, which a sealed session shows"
        if receipt.meta.get("source") in (LEDGER, None)
        else "the halt it cites is from outside the ledger, and attested by the gate alone",
    ]
    fields = ("id", "seq", "kind", "timestamp", "session", "kid", "payload", "meta")
    shown = {name: to_json(getattr(receipt, name)) for name in fields}
    return {**outcome, "records": 1, "session": receipt.session, "receipt": shown}


def _verdict(subject: str, root: bytes | None, fault: Fault | None) -> Outcome:
    return {
        "ok": fault is None,
        "subject": subject,
        "root": format_public_key(root) if root else None,
        "fault": fault and {"problem": str(fault), "seq": fault.seq, "record": fault.record},
        "proven": [],
        "unproven": [],
    }


def _outcome(subject: str, audit: Audit, fault: Fault | None) -> Outcome:
    findings = audit.findings
    outcome = _verdict(subject, audit.book.keyring.root, fault)
    if fault is None:
        checked = f"{audit.records - findings.vouched} signatures were checked"
        vouched = f"they vouch for every byte of the other {count(findings.vouched, 'refusal')}"
        outcome["proven"] = [
            f"all {audit.records} records are signed under this root, by keys with the right",
            f"{checked}, and {vouched}" if findings.vouched else checked,
            "each record chains onto the one before, with no gap",
            "each refusal under a ledger halt cites one that covered it, as its gate knew then",
        ]
        outcome["unproven"] = [*_caveats(audit), _LIMITS]
    session = audit.start.session if audit.start else None
    signatures = {"checked": audit.records - findings.vouched, "vouched_for": findings.vouched}
    totals = {"records": audit.records, "signatures": signatures, "session": session}
    return {**outcome, **totals, **findings.to_json()}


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
    if findings.unaccounted:
        yield f"that the threads and subprocesses of {count(findings.unaccounted, 'task')} ended"
    for what, number in findings.not_understood.items():
        yield f"the meaning of {count(number, 'record')}, chained and signed: {what}"
    for recovery in audit.recoveries:
        yield f"what was lost before record {recovery.seq}: the ledger had been rolled back"
    if audit.seal and audit.seal.payload.get("written_off"):
        yield f"what the orders said that the seal at record {audit.seal.seq} wrote off"
