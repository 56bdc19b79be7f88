"""Alertmanager's webhook, which Grafana also speaks."""

from threading import Lock
from time import time
from typing import Any

from pydantic import BaseModel, Field

from treeship_a2a.admin.terms import MAX_TEXT_LENGTH, wanted_halt
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.errors import InvalidInput, NoRight, OrderRejected

#: A pair of Alertmanagers sends each alert twice at once.
_one_at_a_time = Lock()


class Alert(BaseModel):
    status: str
    labels: dict[str, str] = Field(description="`actor`, and optionally `duration`, as 30m.")
    annotations: dict[str, str] = {}
    fingerprint: str = ""
    starts_at: str = Field("", alias="startsAt")


class Alerts(BaseModel):
    alerts: list[Alert]


def halt_for(workspace: Workspace, alerts: list[Alert], by: str) -> dict[str, Any]:
    """One bad alert does not keep the others from their halts."""
    outcomes = []
    for alert in alerts:
        try:
            with _one_at_a_time:
                outcome = (
                    _halt(workspace, alert, by)
                    if alert.status == "firing"
                    else {"status": "ignored"}
                )
        except NoRight:
            raise
        except (InvalidInput, OrderRejected) as error:
            outcome = {"status": "error", "error": str(error)}
        outcomes.append({"actor": alert.labels.get("actor"), **outcome})
    if outcomes and all(each["status"] == "error" for each in outcomes):
        raise InvalidInput(str(outcomes[0]["error"]))
    return {"alerts": outcomes}


def _halt(workspace: Workspace, alert: Alert, by: str) -> dict[str, str]:
    if "actor" not in alert.labels:
        raise InvalidInput("an alert needs the label `actor`")
    said = (alert.labels.get("alertname"), alert.annotations.get("summary"))
    terms: dict[str, Any] = {"duration": alert.labels.get("duration"), "halted_by": by}
    wanted = wanted_halt(
        alert.labels["actor"], ": ".join(filter(None, said))[:MAX_TEXT_LENGTH], **terms
    )
    firing = f"alert {alert.fingerprint:.100} since {alert.starts_at:.100}"
    standing = workspace.snapshot().halts.naming(wanted.actor, time())
    # Also a halt that has ended: the same firing must not undo an operator's lift.
    for order in workspace.reader.book.orders.copy().values() if alert.fingerprint else ():
        if (order.meta.get("issue_ref"), order.payload.get("actor")) == (firing, wanted.actor):
            return {"status": "repeat", "halt": order.id}
    for halt in () if alert.fingerprint else standing:
        if (halt.halted_by, halt.reason) == (wanted.halted_by, wanted.reason):
            return {"status": "repeat", "halt": halt.id}
    # Even if another stands, as that may end sooner, and a firing is known by its own halt.
    given = workspace.give(wanted, {"issue_ref": firing}, may_repeat=True)
    return {"status": "halted", "halt": given.id}
