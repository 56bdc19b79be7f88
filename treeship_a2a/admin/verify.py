"""Verifying a ledger, a package or a receipt, and saying what that does and does not prove."""

import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import ExitStack, suppress
from io import BytesIO
from typing import BinaryIO
lazy from multiprocessing import get_context
lazy from multiprocessing.context import BaseContext

from treeship_a2a.admin.outcome import NO_GAP, Outcome, bare_outcome, outcome_of
from treeship_a2a.admin.sessions import pruned_sessions
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.audit import Audit, Fault
from treeship_a2a.core.ed25519 import KEY_SIZE, format_public_key
from treeship_a2a.core.halts import LEDGER
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.receipts import MAX_COMMIT, VOUCHES, decode_receipt, verify_receipt
from treeship_a2a.core.records import (
    BLOCKED,
    MAX_RECORD_BYTES,
    ORDER_KINDS,
    SIGN1_TAG,
    Record,
    decode_record,
    read_records,
)
from treeship_a2a.core.state import UNCHAINED, OrderBook, is_unchained, pruned_by
from treeship_a2a.core.stretches import Single, Stretch, examine
from treeship_a2a.core.text import to_json
from treeship_a2a.errors import InvalidRecord, WorkspaceError
from treeship_a2a.ledger.base import Search
from treeship_a2a.ledger.reader import Reader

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
            return bare_outcome("receipt", root, Fault(problem))
    claimed = _claimed_root(head)
    audit = Audit(Keyring(root or claimed or bytes(KEY_SIZE)), is_package=True)
    fault = _run(audit, read_records(file, head), progress, every_signature)
    if not fault and not root:
        fault = Fault(_UNPINNED)
    elif fault and root and claimed not in (root, None):
        fault.args = (f"{fault}. {_OTHER_ROOT}",)
    outcome = outcome_of("package", audit, fault)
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
    while True:
        pruned = _pruned(reader)
        keyring = Keyring(root or reader.config.root, reader.config.workspace_id)
        spans = sorted(map(pruned_by, pruned.values()), key=lambda span: span.start)
        audit = Audit(keyring, is_package=False, pruned=spans)
        fault = _run(audit, _records_of(reader, spans), progress, every_signature)
        if not fault or _pruned(reader) == pruned:  # or rows were dropped from under us
            break
    witnesses = []
    if not fault:
        try:
            _check_no_loss(reader, audit)
            witnesses = [_check_holds(reader, file) for file in kept]
        except Fault as error:
            fault = error
    outcome = outcome_of("ledger", audit, fault) | {"pruned": [*pruned]}
    if not fault:
        if pruned:
            names = ", ".join([*pruned][-10:]) + (" and earlier ones" if len(pruned) > 10 else "")
            at = outcome["proven"].index(NO_GAP)
            outcome["proven"][at] += ", but where refusals and activity were pruned"
            outcome["unproven"].insert(
                0,
                f"the refusals and activity of {names}, which were pruned (--archive checks them)",
            )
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


def _pruned(reader: Reader) -> dict[str, Record]:
    with suppress(WorkspaceError):  # the audit says what is wrong
        reader.read_ledger()
    return pruned_sessions(reader)


def _records_of(reader: Reader, pruned: list[range]) -> Iterator[bytes]:
    """Without what was pruned, even if some of that has yet to be dropped."""
    searches, after = [], -1
    for span in pruned:
        searches += [Search(after, span.start), Search(span.start - 1, span.stop, [*ORDER_KINDS])]
        after = span.stop - 1
    for search in (*searches, Search(after)):
        yield from (row.record for row in reader.ledger.rows(search))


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
    if threading.active_count() > 1:  # a forked worker could inherit another thread's lock
        cores = 1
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
                    pool = futures.ProcessPoolExecutor(min(cores, 61), _forking(), gc.disable)
                    stack.callback(pool.shutdown, cancel_futures=True)
                pending.append(pool.submit(examine, batch, keys, every_signature))
                if len(pending) > 2 * cores:
                    yield pending.popleft().result()
        except InvalidRecord:  # what comes before an unreadable record may hold an earlier fault
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)


def _forking() -> BaseContext:
    """Workers that are started in another way would each run the caller's script again."""
    return get_context("fork" if sys.platform == "linux" else None)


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
    if not rows and any(record.seq in pruned_by(each) for each in pruned_sessions(reader).values()):
        raise Fault("its session was pruned: look for it in the archive", record.seq, record.id)
    if not rows or decode_record(rows[0].record).id != record.id:
        raise Fault("the ledger has lost it: its tail was cut or rewritten", record.seq, record.id)
    return record


def _verify_one(data: bytes, root: bytes | None) -> Outcome:
    if root is None:
        return bare_outcome("receipt", root, Fault(_UNPINNED))
    try:
        receipt = verify_receipt(data, format_public_key(root))
    except InvalidRecord as error:
        return bare_outcome("receipt", root, Fault(str(error)))
    outcome = bare_outcome("receipt", root, None)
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
