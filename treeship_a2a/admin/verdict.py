"""The one answer to "is it stopped?", in the same words for the page and the command."""

from treeship_a2a.admin.confirmation import enforcement_among
from treeship_a2a.admin.fleet import Report
from treeship_a2a.core.actors import EVERYONE
from treeship_a2a.core.reports import HEARSAY, PROXY
from treeship_a2a.core.text import count
from treeship_a2a.ledger.reader import Reader

CLEAR, STOPPED, NOT_STOPPED, NOT_KNOWN = "clear", "stopped", "not stopped", "not known"
#: Of more halts, the older ones count only by the survivors that gates name.
_HALTS_JUDGED, _SURVIVORS_NAMED = 50, 20


def verdict_on(reader: Reader, status: Report) -> Report:
    """Also gives each of the latest halts its own `state`."""
    halts, live = status["halts"], status["gates"]
    survivors = {_key(each): each for each in status["survivors"]} if halts else {}
    for halt in halts[-_HALTS_JUDGED:]:
        halt["state"] = NOT_KNOWN  # gates confirm no halt from outside the ledger
        if (order := reader.book.orders.get(halt["halt"])) and not status["outage"]:
            state = enforcement_among(reader, order, live, status["vanished"])
            survivors |= {_key(each): each for each in state["survivors"]}
            has_work = any(each["kind"] != "gate" for each in state["survivors"])
            halt["state"] = (
                STOPPED if state["confirmed"] else NOT_STOPPED if has_work else NOT_KNOWN
            )
    working = [each for each in survivors.values() if each["kind"] != "gate"]
    if working:
        answer, why = NOT_STOPPED, f"{count(len(working), 'survivor')} may still be working"
    elif doubt := _doubt(status, len(survivors)):
        answer, why = NOT_KNOWN, doubt
    elif halts:
        answer, why = STOPPED, f"Confirmed by {count(len(live), 'gate')}"
        if any(PROXY in gate["coverage"] for gate in live):
            why += f". Behind a proxy, each end is {HEARSAY}"
    else:
        answer, why = CLEAR, f"{count(len(live), 'gate')} running"
    heading = "" if answer == CLEAR else "Stopped: " if answer == STOPPED else f"{answer.upper()}: "
    text = f"{heading}{_who(status)}. {why[0].upper()}{why[1:]}."
    return {
        "state": answer,
        "text": text[0].upper() + text[1:],
        "survivors": [*survivors.values()][:_SURVIVORS_NAMED],
    }


def _doubt(status: Report, unconfirmed: int) -> str | None:
    if status["outage"]:
        return (
            f"the halts cannot be read ({status['outage']}). "
            "To stop everyone, run `touch HALT` in the workspace on each host"
        )
    if unconfirmed:
        return f"{count(unconfirmed, 'gate')} may be working on, with no confirmation"
    if not status["gates"]:
        return "no gate is running on this workspace"
    if any(halt.get("state") == NOT_KNOWN for halt in status["halts"]):
        return "gates do not confirm a halt from outside the ledger: see what is running"
    if not status["halts"] and (
        silent := [each for each in status["vanished"] if not each["dead"]]
    ):
        return f"{count(len(silent), 'gate')} fell silent, and a halt would not reach it"
    if failing := [gate for gate in status["gates"] if gate["outage"]]:
        return f"{count(len(failing), 'gate')} cannot check for halts"
    return None


def _who(status: Report) -> str:
    halts = status["halts"]
    everyone = [each for each in halts if each["actor"] == EVERYONE and each["scope"] == "global"]
    is_alone = len(halts) == 1 and halts[0]["scope"] == "global"
    if named := halts if is_alone else everyone:
        exempt = sorted(set.intersection(*(set(each["exempt"]) for each in named)))
        names = ", ".join(exempt[:3]) + (f" and {len(exempt) - 3} more" if len(exempt) > 3 else "")
        whom = "everyone" if everyone else f"{named[0]['actor']:.120}"
        return f"{whom} except {names} is halted" if exempt else f"{whom} is halted"
    if halts:
        partial = sum(bool(each["exempt"]) or each["scope"] != "global" for each in halts)
        limits = f", {partial} with exemptions or a narrow scope" if partial else ""
        return f"{count(len(halts), 'halt')} standing{limits}"
    return "no halt is known" if status["outage"] else "nothing is halted"


def _key(survivor: Report) -> tuple[object, ...]:
    return tuple(survivor[name] for name in ("host", "pid", "task_id", "kind", "what"))
