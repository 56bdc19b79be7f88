"""What `verify` found, in words and as one page that loads nothing and runs nothing."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from treeship_a2a.admin.outcome import Outcome
from treeship_a2a.admin.summary import summarise
from treeship_a2a.core.receipts import STAGE_NAMES, refused_in
from treeship_a2a.core.text import LAST_TIME, count, format_time, parse_time, printable
from treeship_a2a.errors import InvalidInput

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 240, 60, 24, 30
_MAX_MARKS = 200
_ORIGINS = {"earlier": " [from before this session]", "recovered": " [recovered after a rollback]"}


def headline(outcome: dict[str, Any]) -> str:
    if not outcome["ok"]:
        return f"NOT VERIFIED: {outcome['fault']['problem']}"
    records = "" if outcome["subject"] == "receipt" else f" of {outcome['records']:,} records"
    return f"verified: {outcome['subject']}{records}, under {outcome['root']}"


def describe_event(event: dict[str, Any]) -> str:
    reason = f": {event['reason']}" if event.get("reason") else ""
    return f"{what_happened(event)}, by {who_signed(event)}{reason}"


def describe_delay(delay: dict[str, Any]) -> str:
    took = "not logged" if delay["seconds"] is None else f"{max(delay['seconds'], 0):.3f} s"
    started = count(delay["started_in_gap"], "covered task")
    names = f": {', '.join(map(str, delay['tasks'][:5]))}" if delay["tasks"] else ""
    gate = f"{delay['host']} ({delay['gate'][:11]})"
    return f"{delay['halt']} on {gate}: {took}, in which it started {started}{names}"


def who_signed(event: dict[str, Any]) -> str:
    key = f"key {event['key_name']}"
    return f"{event['by']} ({key})" if event["by"] else key


def what_happened(event: dict[str, Any]) -> str:
    if cause := event.get("unchained"):
        return f"{_action(event)} [given outside the chain, as {cause}]"
    return _action(event) + _ORIGINS.get(event["origin"], "")


def _action(event: dict[str, Any]) -> str:
    match event["event"]:
        case "halt" if "scope" in event:
            terms = [
                event["id"],
                event["scope"] != "global" and event["scope"],
                event["approvals"] > 1 and f"lifted by {event['approvals']} keys",
                event["caller"] and f"of {event['caller']}",
                event["expires_at"] and f"until {event['expires_at']}",
                event["exempt"] and f"except {' '.join(event['exempt'])}",
                f"{event['refusals']:,} refused",
            ]
            return f"HALT {event['actor']} ({', '.join(filter(None, terms))})"
        case "lift" if "honoured" in event:
            ignored = "" if event["honoured"] else ", NOT HONOURED"
            if event["override"]:
                ignored += ", BY THE ROOT'S OVERRIDE, without its approvals"
            return f"LIFT {event['actor']} (ends {event['halt']}{ignored})"
        case "approval" if "approved" in event:
            share = f"{event['approved']} of {event['approvals']}"
            return f"approved lifting {event['actor']} ({share}, for {event['halt']})"
        case "grant" if isinstance(event.get("rights"), list):
            rights = ", ".join(map(str, event["rights"]))
            return f"enrolled {event['name']} ({event['key']}: {rights})"
        case "retire":
            return f"retired {event.get('key')}"
        case "start" | "seal" as action:
            name = f" ({event['name']})" if event.get("name") else ""
            return f"{'started' if action == 'start' else 'sealed'} {event.get('session')}{name}"
        case "prune":
            return f"archived {event.get('session')}, to drop its refusals and activity"
        case "keep":
            return f"listed orders of {event.get('key')} for its retirement"
        case "join":
            return "brought into the chain what had been given outside it"
        case "recover":
            return "NOTICED THAT THE LEDGER HAD LOST RECORDS"
        case other:
            return f"unknown action {other}"


def render_report(outcome: Outcome) -> str:
    refusals = outcome.get("refusals") or {"total": 0, "by_actor": [], "over_time": []}
    timeline, who = outcome.get("timeline", []), refusals["by_actor"]
    if receipt := outcome.get("receipt"):
        meta = receipt["meta"]
        actor, trust = refused_in(receipt["payload"], meta)
        under = str(receipt["payload"].get("evidence_digest"))
        who = [{"count": 1, **meta, "actor": actor, "trust": trust, "under": under}]
    halts = {event["id"]: f"halt of {event['actor']}" for event in timeline if "scope" in event}
    rows = [*map(_timeline_row, timeline)]
    for source, since in refusals.get("other_sources", {}).items():
        rows.append((_when(since), f"first refusal under a halt from {source}", "not recorded", ""))
    unread = "None." if outcome["ok"] else "Not known: none was read before the fault."
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        tone="good" if outcome["ok"] else "bad",
        verdict=_text(headline(outcome)),
        subject=_text(outcome.get("session") if outcome["subject"] != "ledger" else "whole ledger"),
        summary="".join(f"<p>{_text(paragraph)}</p>" for paragraph in summarise(outcome)),
        claims=_claims("Proven", outcome["proven"]) + _claims("Not proven", outcome["unproven"]),
        timeline=_table(
            ("Time (UTC)", "What", "By", "Reason"), sorted(rows, key=lambda row: str(row[0]))
        )
        or f"<p>{unread}</p>",
        plot=_plot(refusals, timeline) if refusals["over_time"] else f"<p>{unread}</p>",
        refused=_table(
            ("Actor", "Known as", "Stage", "Under", "Refusals"),
            (
                (
                    r["actor"],
                    r.get("trust"),
                    STAGE_NAMES.get(str(r.get("stage"))),
                    halts.get(r["under"], r["under"]),
                    _number(r["count"]),
                )
                for r in who
            ),
        )
        or f"<p>{unread}</p>",
    )


def _text(value: object) -> str:
    return "" if value is None else escape(printable(value))


def _number(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)


def _claims(heading: str, claims: list[str]) -> str:
    items = "".join(f"<li>{_text(claim)}</li>" for claim in claims)
    return f"<div><h2>{heading}</h2><ul>{items}</ul></div>" if claims else ""


def _timeline_row(event: dict[str, Any]) -> tuple[object, ...]:
    notes = (event.get(name) for name in ("reason", "issue_ref", "incident_url"))
    return (
        _when(event["timestamp"]),
        what_happened(event),
        who_signed(event),
        " · ".join(map(str, filter(None, notes))),
    )


def _table(headings: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> str:
    """Each cell carries its heading, which a narrow screen shows beside it."""

    def cells(row: tuple[object, ...]) -> str:
        labelled = zip(headings, row, strict=True)
        return "".join(f'<td data-label="{label}">{_text(cell)}</td>' for label, cell in labelled)

    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{cells(row)}</tr>" for row in rows)
    return body and f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _when(timestamp: object) -> str:
    return str(timestamp).replace("T", " ").removesuffix("Z")


def _marks(timeline: list[dict[str, Any]]) -> Iterator[tuple[float, dict[str, Any]]]:
    for event in timeline:
        if event["event"] in ("halt", "lift") and event["origin"] != "earlier":
            with suppress(InvalidInput):
                yield parse_time(event["timestamp"]), event


def _plot(refusals: dict[str, Any], timeline: list[dict[str, Any]]) -> str:
    buckets, width = refusals["over_time"], refusals["bucket_seconds"]
    marks = list(_marks(timeline))[:_MAX_MARKS]
    times = [buckets[0][0], buckets[-1][0] + width, *(at for at, _ in marks)]
    start, end = min(times), max(times)
    peak, floor = max(number for _, number in buckets), _HEIGHT - _BOTTOM
    scale = (_WIDTH - _LEFT - 20) / (end - start)

    def x_of(at: float) -> float:
        return float(round(_LEFT + (at - start) * scale, 1))

    shapes = [
        f'<line class="axis" x1="{_LEFT}" x2="{_WIDTH}" y1="{y}" y2="{y}"/>'
        f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{value:,}</text>'
        for y, value in ((floor, 0), (_TOP, peak))
    ]
    for at, number in buckets:
        height = max(1, (floor - _TOP) * number / peak)
        shapes.append(
            f'<rect x="{x_of(at)}" y="{floor - height:.1f}" height="{height:.1f}" '
            f'width="{max(width * scale - 1, 1):.1f}">'
            f"<title>{number:,} from {_clock(at)}</title></rect>"
        )
    shapes += [
        f'<line class="{event["event"]}" x1="{x_of(at)}" x2="{x_of(at)}" y1="8" y2="{floor}">'
        f"<title>{_text(what_happened(event))}</title></line>"
        for at, event in marks
    ]
    shapes += [
        f'<text x="{x_of(at)}" y="{_HEIGHT - 8}" text-anchor="{anchor}">{_clock(at)}</text>'
        for at, anchor in ((start, "start"), (end, "end"))
    ]
    caption = f"{refusals['total']:,} refusals, in bars of {width:,} s"
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}">'
        f'{"".join(shapes)}</svg><p class="muted">{caption}. '
        'A <span class="halt">solid line</span> is a halt, '
        'a <span class="lift">dashed line</span> a lift.</p>'
    )


def _clock(seconds: float) -> str:
    return format_time(min(max(seconds, 0), LAST_TIME), "seconds")
