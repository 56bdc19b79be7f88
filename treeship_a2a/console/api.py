"""The API's operations, and what they accept. Each runs in a worker thread."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from treeship_a2a.admin.caveats import NOBODY
from treeship_a2a.admin.confirmation import BRIEF_WAIT
from treeship_a2a.admin.history import (
    inspect_record,
    latest_refusals,
    orders_about,
    time_bound,
    work_over_time,
)
from treeship_a2a.admin.keys import own_key
from treeship_a2a.admin.status import give_halt, give_lift, list_halts, read_status
from treeship_a2a.admin.tasks import dry_run, list_tasks
from treeship_a2a.admin.terms import actor_filter
from treeship_a2a.admin.tokens import Token
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.console.alerts import Alerts, halt_for
from treeship_a2a.errors import InvalidInput, NoRight, OrderRejected, TreeshipError

Document = dict[str, Any]

PLOT_SECONDS, _ORDERS_SHOWN = 600, 200


class Terms(BaseModel):
    # A misspelt term must not be dropped from an order without a word.
    model_config = ConfigDict(extra="forbid")


class LiftOrder(Terms):
    actor: str = Field(
        description="A URI, a prefix like agent://acme/*, or *. To lift, also an id."
    )
    reason: str | None = None


class HaltOrder(LiftOrder):
    duration: str | None = Field(None, description="Expire after, say, 30m or 2h.")
    expires_at: str | None = Field(None, description="RFC 3339, with a time zone.")
    exempt_agents: list[str] = []
    scope: Literal["global", "loops-and-batch", "loops-only"] = "global"
    issue_ref: str | None = None
    incident_url: str | None = None
    caller: str | None = Field(None, description="With context://ID, whose conversation it is.")
    approvals: int = Field(1, ge=1, le=100, description="How many different keys its lift takes.")
    replaces: str | None = Field(None, description="A halt to lift once this stands. Needs `lift`.")
    dry_run: bool = Field(False, description="Only show what it would hit. Needs `view` too.")


class TaskQuery(Terms):
    actor: str | None = Field(None, max_length=1024, description="A URI or a prefix.")
    since: str | None = Field(None, description="Also what ran: a time, or so long ago, as 2h.")
    until: str | None = None
    limit: int = Field(1000, ge=1, le=100_000, description="The latest so many.")


class ReceiptQuery(Terms):
    before_seq: int | None = Field(None, ge=0, lt=2**62, description="The last page's `next`.")
    limit: int = Field(50, ge=1, le=500)
    actor: str | None = Field(None, max_length=1024, description="A URI or a prefix.")
    stage: Literal["admission", "receipt", "running", "dispatch", "tool", "check"] | None = None
    halt: str | None = Field(None, max_length=100, pattern=r"^[\w:]+$", description="A halt's id.")


class HistoryQuery(Terms):
    actor: str | None = Field(None, max_length=1024, description="A URI or a prefix.")


class NotFound(TreeshipError):
    pass


class Call(NamedTuple):
    workspace: Workspace
    token: Token
    terms: Any
    path: dict[str, str]


class Operation(NamedTuple):
    method: str
    path: str
    #: The right that the token needs; None if any token will do.
    right: str | None
    summary: str
    #: None for the event stream, which is not a single answer.
    run: Callable[[Call], Document] | None
    terms: type[BaseModel] | None = None


def _halt(call: Call) -> Document:
    terms = call.terms.model_dump()
    by, actor = _signed_name(call.token), terms.pop("actor")
    if terms.pop("dry_run"):
        if "view" not in call.token.rights:
            raise NoRight("a dry run shows tasks, so it needs a token with the right to view")
        return dry_run(call.workspace.reader, actor, **terms)
    if terms["replaces"] and "lift" not in call.token.rights:
        raise NoRight("replacing a halt lifts it, so it needs a token with the right to lift")
    give = partial(give_halt, call.workspace, actor, BRIEF_WAIT, 0, halted_by=by, **terms)
    return _visible(call, give, "is already halted, or cannot be on these terms")


def _lift(call: Call) -> Document:
    order, by = call.terms, _signed_name(call.token)
    give = partial(give_lift, call.workspace, order.actor, BRIEF_WAIT, 0, order.reason, by)
    return _visible(call, give, "is not halted by an order that this can lift")


def _signed_name(token: Token) -> str:
    return f"token:{token.name}"


def _visible(call: Call, give: Callable[[], Document], rejection: str) -> Document:
    """A token that may not view learns of its own order, and of the gates only in numbers."""
    if "view" in call.token.rights:
        return give()
    try:
        result = give()
    except NoRight:
        raise
    except OrderRejected:  # its text has others' names and reasons
        raise OrderRejected(f"{call.terms.actor} {rejection}: no order was given") from None
    state = result["enforcement"] or {}
    totals = {name: state.get(name) for name in ("confirmed", "enforcing", "lagging", "tasks")}
    own = ("status", "actor", "halt", "lift", "issued_at", "expires_at", "approvals")
    shown = {name: result[name] for name in own if name in result}
    if NOBODY in (notice := result.get("notice") or ""):
        notice = notice.partition(": did you mean")[0]  # that is another's name
    shown["notice"] = (
        notice if "NO APPROVALS" not in notice else "NO APPROVALS: one key can lift it"
    )
    if "still_halted_by" in result:
        shown["still_halted_by"] = [{"halt": each["halt"]} for each in result["still_halted_by"]]
    return {**shown, "enforcement": totals}


def _gates(call: Call) -> Document:
    status = read_status(call.workspace)
    return {name: status[name] for name in ("gates", "vanished", "survivors", "callers", "outage")}


def _tasks(call: Call) -> Document:
    query = call.terms
    bounds = time_bound(query.since), time_bound(query.until)
    listing = list_tasks(call.workspace.reader, actor_filter(query.actor), *bounds)
    is_cut = listing["cut"] or len(listing["tasks"]) > query.limit
    return {**listing, "tasks": listing["tasks"][-query.limit :], "cut": is_cut}


def _receipts(call: Call) -> Document:
    page = latest_refusals(call.workspace, **call.terms.model_dump())
    return {"receipts": page, "next": page[-1]["seq"] if len(page) == call.terms.limit else None}


def _history(call: Call) -> Document:
    actor = call.terms.actor
    orders = orders_about(call.workspace, actor, _ORDERS_SHOWN)
    return {"orders": orders, **work_over_time(call.workspace, actor, PLOT_SECONDS)}


def _receipt(call: Call) -> Document:
    try:
        return inspect_record(call.workspace, call.path["id"])
    except InvalidInput as error:
        raise NotFound(str(error)) from None


def _ready(call: Call) -> Document:
    call.workspace.halts()  # raises if a source cannot be read
    return {"ready": True}


def _me(call: Call) -> Document:
    key_rights = []
    with suppress(TreeshipError):
        key_rights = own_key(call.workspace)["rights"]
    usable = [right for right in call.token.rights if right == "view" or right in key_rights]
    return {
        "name": call.token.name,
        "rights": call.token.rights,
        "usable_rights": usable,
        "expires_at": call.token.expires_at,
        "root": call.workspace.root_key,
    }


OPERATIONS = (
    Operation("POST", "/api/halt", "halt", "Halt an actor, a prefix or *", _halt, HaltOrder),
    Operation(
        "POST",
        "/api/alertmanager",
        "halt",
        "Halt the actors that firing alerts name",
        lambda call: halt_for(call.workspace, call.terms.alerts, _signed_name(call.token)),
        Alerts,
    ),
    Operation("POST", "/api/lift", "lift", "Lift the halts of an actor", _lift, LiftOrder),
    Operation(
        "GET",
        "/api/halts",
        "view",
        "The halts that stand",
        lambda call: list_halts(call.workspace, tidy=False),
    ),
    Operation("GET", "/api/gates", "view", "Live and vanished gates, and recent callers", _gates),
    Operation("GET", "/api/tasks", "view", "What runs now, or what ran", _tasks, TaskQuery),
    Operation(
        "GET", "/api/history", "view", "Orders, and the last minutes' work", _history, HistoryQuery
    ),
    Operation("GET", "/api/receipts", "view", "Refusals, newest first", _receipts, ReceiptQuery),
    Operation("GET", "/api/receipts/{id}", "view", "One record, and if it verifies", _receipt),
    Operation("GET", "/api/events", "view", "Server-sent `status` and `refusals` events", None),
    Operation("GET", "/api/ready", "view", "200 if the halt check can run, else 503", _ready),
    Operation("GET", "/api/me", None, "The token's rights, and those that the key allows", _me),
)
