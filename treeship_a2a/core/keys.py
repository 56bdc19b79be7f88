"""Which keys may sign what, starting from one pinned root."""

from collections.abc import Iterable
from typing import NamedTuple

from treeship_a2a.core.ed25519 import KEY_SIZE, key_id
from treeship_a2a.core.records import ACTIVITY, BLOCKED, HALT, KEY, SESSION, Record
from treeship_a2a.core.text import is_list_of
from treeship_a2a.errors import InvalidRecord, UntrustedSigner

RIGHTS = ("halt", "lift", "refuse", "enrol")
_KNOWN_META = frozenset({"by"})


class Key(NamedTuple):
    id: str
    public: bytes
    name: str
    rights: frozenset[str]
    grant: Record | None = None
    retirement: Record | None = None
    #: Once retired, the digests of the only orders by this key that count.
    valid_orders: frozenset[bytes] = frozenset()


def right_needed(kind: str, action: object) -> str | None:
    """The right that signing such a record takes. None means that any enrolled key may."""
    if kind in (BLOCKED, ACTIVITY):
        return "refuse"
    if kind == HALT:
        return "lift" if action == "lift" else "halt"
    if kind == KEY:
        return "enrol"
    # A seal vouches for the whole session, so it takes the right that agent hosts never hold.
    return "lift" if kind == SESSION and action != "recover" else None


def outlives_its_key(order: Record) -> bool:
    """A halt, which only a lift may end, and the grant that may be needed to verify one."""
    return (
        order.action == "grant"
        if order.kind == KEY
        else order.kind == HALT and order.action != "lift"
    )


class Keyring:
    def __init__(self, root: bytes, workspace: str | None = None) -> None:
        self.root = root
        self.root_id = key_id(root)
        #: When not pinned, learnt from the first record that the root signed.
        self.workspace = workspace
        self.keys = {self.root_id: Key(self.root_id, root, "root", frozenset(RIGHTS))}
        #: The parts of a list of orders that was too long for its retirement, by their digests.
        self._kept: dict[bytes, list[bytes]] = {}

    def signer_of(
        self,
        record: Record,
        *,
        signature_checked: bool = False,
        position: int | None = None,
        is_vouched_for: bool = False,
    ) -> Key:
        """The key that signed `record`, provided that it had the right to.

        Retirements list no refusals: one is valid if its `position` in the ledger is earlier. An
        order that `outlives_its_key` is valid if another key's record vouches for it.
        """
        key = self.keys.get(record.kid)
        if key is None:
            raise UntrustedSigner("not signed by this workspace")
        if not signature_checked and not record.is_signed_by(key.public):
            raise InvalidRecord("not signed by this workspace: its signature does not verify")
        if self.workspace is None:
            self.workspace = record.workspace
        if record.workspace != self.workspace:
            raise UntrustedSigner("not signed by this workspace: it belongs to another")
        if key.retirement and record.digest not in key.valid_orders:
            is_earlier = position is not None and position < key.retirement.seq
            if not (
                is_earlier
                if record.kind in (BLOCKED, ACTIVITY)
                else is_vouched_for and outlives_its_key(record)
            ):
                raise UntrustedSigner(f"its key {key.id} was retired by {key.retirement.id}")
        right = right_needed(record.kind, record.action)
        if right and right not in key.rights:
            raise UntrustedSigner(f"its key {key.id} has no right to {right}")
        return key

    def apply(self, record: Record, signer: Key) -> None:
        """Take in a key.v1 record that `signer_of` passed."""
        if record.action == "retire":
            self._retire(record, signer)
        elif record.action == "grant" and not record.has_unknown_crit(_KNOWN_META):
            self._grant(record, signer)
        elif record.action == "keep" and is_list_of(record.payload.get("orders"), bytes):
            self._kept[record.digest] = record.payload["orders"]

    def credentials(self, kid: str) -> list[bytes]:
        """The grants that lead from the root to `kid`, the root's first."""
        grants = []
        while kid != self.root_id and kid in self.keys and (grant := self.keys[kid].grant):
            grants.append(grant.encode())
            kid = grant.kid
        return grants[::-1]

    def origin_of(self, kid: str) -> Key:
        """The key that this one succeeds, through any number of rotations."""
        key = self.keys[kid]
        while key.grant and key.grant.kid != key.id and self._is_rotation(key.grant):
            key = self.keys[key.grant.kid]
        return key

    def _is_rotation(self, grant: Record) -> bool:
        if "replaces" in grant.payload:
            return bool(grant.payload["replaces"] == grant.kid)
        # Version 0.1.0 does not say so: the old key grants its own name, and retires itself next.
        old = self.keys[grant.kid]
        return (
            old.retirement is not None
            and (old.retirement.kid, old.retirement.seq) == (old.id, grant.seq + 1)
            and grant.payload.get("name") == old.name
        )

    def holding(self, right: str) -> Iterable[Key]:
        return (key for key in self.keys.values() if right in key.rights and not key.retirement)

    def _grant(self, record: Record, signer: Key) -> None:
        public, rights = record.payload.get("public_key"), record.payload.get("rights")
        if not isinstance(public, bytes) or len(public) != KEY_SIZE or not is_list_of(rights, str):
            raise InvalidRecord("it is not a well-formed key grant")
        # Nobody passes on a right that they lack, and a key is granted only once.
        held = signer.rights.intersection(record.payload["rights"])
        key = Key(key_id(public), public, str(record.payload.get("name", "")), held, record)
        is_disowned = signer.retirement and record.digest not in signer.valid_orders
        self.keys.setdefault(
            key.id, key._replace(retirement=signer.retirement) if is_disowned else key
        )

    def _retire(self, record: Record, signer: Key) -> None:
        key = self.keys.get(str(record.payload.get("key_id")))
        orders, more = record.payload.get("orders", []), record.payload.get("more", [])
        if not is_list_of(orders, bytes) or not is_list_of(more, bytes):
            raise InvalidRecord("it is not a well-formed key retirement")
        if key is None or key.retirement:
            return
        if not key.rights <= signer.rights:
            raise UntrustedSigner(f"its key {signer.id} cannot retire one with more rights")
        valid = frozenset([*orders, record.digest]).union(*(self._kept.get(d, ()) for d in more))
        self.keys[key.id] = key._replace(retirement=record, valid_orders=valid)
