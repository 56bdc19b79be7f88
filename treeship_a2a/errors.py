"""Every error that the package raises on purpose."""

from typing import Any, ClassVar


class TreeshipError(Exception):
    """The base of all the package's errors."""


class InvalidInput(TreeshipError, ValueError):
    """An actor, time, key or option that cannot be used. Nothing was written."""


class InvalidRecord(TreeshipError, ValueError):
    """A record or receipt that is malformed, forged, or not what it was said to be."""


class UntrustedSigner(InvalidRecord):
    """A well-formed record whose key is unknown, retired or lacks the right."""


class OrderRejected(TreeshipError):
    """An order that was not given: a repeat, nothing to lift, or a key without the right."""


class NoRight(OrderRejected):
    """The key in use is not enrolled, was retired, or lacks the right."""


class WorkspaceError(TreeshipError):
    """The workspace, its key or its ledger cannot be used."""


class LedgerBusy(WorkspaceError):
    """Someone else holds a lock on the ledger. Nothing was written."""


class OutcomeUnknown(WorkspaceError):
    """A commit was sent and not answered, so it may yet take effect."""


class NoWorkspace(WorkspaceError):
    """There is no workspace at that place."""


class Refused(TreeshipError):
    """Work that a gate turned away. `retryable` tells the two kinds apart."""

    label: ClassVar[str]
    prefix: ClassVar[str]
    retryable: ClassVar[bool]

    #: On a client, the A2A task or status update that carried the refusal, if one did.
    task: Any = None

    def metadata(self) -> dict[str, str]:
        """The keys that carry this refusal on the wire."""
        return {"treeship_refusal": self.label}


class Unavailable(Refused):
    """The check could not run, so the work was not admitted. Try again later."""

    label = "unavailable"
    prefix = "unavailable (retry):"
    retryable = True

    def __init__(self, cause: str = "the halt check cannot run") -> None:
        super().__init__(cause)

    def __str__(self) -> str:
        return f"{self.prefix} {self.args[0]}"


class Halted(Refused):
    """An operator's halt covers the work. Do not retry it.

    `halt` is the halt's id. `receipt` is the signed blocked.v1 record as text and `receipt_id`
    its id; both are None when the refusal could not be recorded. `verified` is true on a client
    that checked the receipt against a pinned key and its own request.
    """

    label = "halted"
    prefix = "halted (do not retry):"
    retryable = False
    verified = False

    def __init__(
        self, halt: str | None, receipt_id: str | None = None, receipt: str | None = None
    ) -> None:
        super().__init__(halt, receipt_id, receipt)
        self.halt = halt
        self.receipt_id = receipt_id
        self.receipt = receipt

    def __str__(self) -> str:
        evidence = f"receipt {self.receipt_id}" if self.receipt_id else "no receipt"
        return f"{self.prefix} an operator's halt stops this work (halt {self.halt}, {evidence})"

    def metadata(self) -> dict[str, str]:
        keys = {
            "treeship_refusal": self.label,
            "treeship_halt": self.halt,
            "treeship_receipt_id": self.receipt_id,
            "treeship_receipt": self.receipt,
        }
        return {key: value for key, value in keys.items() if value}
