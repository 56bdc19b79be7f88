"""What the evidence shows, in a few plain sentences for someone who was not there."""

from collections.abc import Iterator
from typing import Any

from treeship_a2a.admin.outcome import Outcome
from treeship_a2a.core.text import clip, count

_HALTS_TOLD, _LONGEST_QUOTE = 10, 200


def summarise(outcome: Outcome) -> Iterator[str]:
    """A paragraph at a time."""
    if not outcome["ok"]:
        yield (
            "This evidence does not verify, so this page proves nothing. It shows at most what was "
            "read before the fault, and cannot say what else happened."
        )
        return
    if outcome["subject"] == "receipt":
        yield "This is one receipt: a signed record that a gate refused or stopped some work."
    halts = [
        event
        for event in outcome.get("timeline", ())
        if event["event"] == "halt" and "scope" in event
    ]
    if not halts and outcome["subject"] != "receipt":
        yield "Nobody gave a signed halt in this evidence."
    yield from (" ".join(_story_of(halt, outcome)) for halt in halts[-_HALTS_TOLD:])
    if len(halts) > _HALTS_TOLD:
        yield f"The timeline has {count(len(halts) - _HALTS_TOLD, 'earlier halt')}."
    for source, since in outcome.get("refusals", {}).get("other_sources", {}).items():
        yield (
            f"From {_time(since)}, work was also refused because of a halt outside the ledger "
            f"({source}). Who gave that halt is not in this evidence."
        )
    yield (
        "The signatures prove that the holders of this workspace's keys wrote these records, and "
        "that none has been changed. They cannot prove that work outside the gates stopped."
    )


def _story_of(halt: dict[str, Any], outcome: Outcome) -> Iterator[str]:
    whom = "everyone" if halt["actor"] == "*" else _brief(halt["actor"])
    whom += f" except {_brief(', '.join(halt['exempt']))}" if halt["exempt"] else ""
    yield f"At {_time(halt['timestamp'])}, {_person(halt)} halted {whom}."
    if halt["scope"] != "global":
        yield f"Its scope was {halt['scope']}, so it let A2A tasks go on."
    reason = halt["reason"]
    yield f"The reason given was “{_brief(reason)}”." if reason else "No reason was given."
    activity = outcome["activity"]
    if before := activity["before_halts"].get(halt["id"]):
        tasks = count(before, "task")
        yield f"Before that, the log shows at least {tasks} that it would have covered."
    delays = [each for each in activity["delays"] if each["halt"] == halt["id"]]
    if seconds := [each["seconds"] for each in delays if each["seconds"] is not None]:
        late = count(sum(each["started_in_gap"] for each in delays), "covered task")
        gates = f"The {count(len(seconds), 'gate')} that logged it"
        slowest = max(0, *seconds)
        yield f"{gates} had applied it within {slowest:.2f} s, and in that time {late} began."
    else:
        yield "No gate logged how soon it applied it."
    heard = {each["gate"] for each in delays if each["seconds"] is not None}
    if silent := [
        gate["host"]
        for gate in activity["gates"]
        if gate["gate"] not in heard
        and not gate["signed_off"]
        and gate["until"] < halt["timestamp"]
    ]:
        gates, hosts = count(len(silent), "gate"), _brief(", ".join(sorted({*silent})))
        yield f"It is NOT KNOWN to have reached {gates} with no log since and no sign-off: {hosts}."
    refused = halt["refusals"] - halt["stopped"] - halt["not_stopped"]
    stopped = count(halt["stopped"], "running task")
    yield f"It stopped {stopped}, and refused {count(refused, 'request')}."
    if halt["not_stopped"]:
        yield f"Of {count(halt['not_stopped'], 'more task')}, some work survived or finished first."
    yield _end_of(halt, outcome["timeline"])


def _end_of(halt: dict[str, Any], timeline: list[dict[str, Any]]) -> str:
    for lift in timeline:
        if lift["event"] == "lift" and lift.get("halt") == halt["id"] and lift.get("honoured"):
            override = ", by the root's override of its approvals" if lift["override"] else ""
            why = f" (“{_brief(lift['reason'])}”)" if lift["reason"] else ""
            return f"At {_time(lift['timestamp'])}, {_person(lift)} lifted it{override}{why}."
    if halt["expires_at"]:
        expiry = _time(halt["expires_at"])
        return f"It was not lifted in this evidence, and was set to expire at {expiry}."
    return "It is STILL STANDING where this evidence ends."


def _person(event: dict[str, Any]) -> str:
    return f"{event['by'] or 'someone'} (with the key “{event['key_name']}”)"


def _brief(text: object) -> str:
    return clip(str(text), _LONGEST_QUOTE) + ("…" if len(str(text)) > _LONGEST_QUOTE else "")


def _time(text: str) -> str:
    return f"{text[:19].replace('T', ' ')} UTC"
