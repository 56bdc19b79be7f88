"""The words in which `verify` and the report tell what happened."""

from typing import Any

_ORIGINS = {"earlier": " [from before this session]", "recovered": " [recovered after a rollback]"}


def headline(outcome: dict[str, Any]) -> str:
    if not outcome["ok"]:
        return f"NOT VERIFIED: {outcome['fault']['problem']}"
    records = "" if outcome["subject"] == "receipt" else f" of {outcome['records']:,} records"
    return f"verified: {outcome['subject']}{records}, under {outcome['root']}"


def describe_event(event: dict[str, Any]) -> str:
    reason = f": {event['reason']}" if event.get("reason") else ""
    return f"{what_happened(event)}, by {who_signed(event)}{reason}"


def who_signed(event: dict[str, Any]) -> str:
    key = f"key {event['key_name']}"
    return f"{event['by']} ({key})" if event["by"] else key


def what_happened(event: dict[str, Any]) -> str:
    return _action(event) + _ORIGINS.get(event["origin"], "")


def _action(event: dict[str, Any]) -> str:
    match event["event"]:
        case "halt" if "scope" in event:
            terms = [
                event["id"],
                event["scope"] != "global" and event["scope"],
                event["expires_at"] and f"until {event['expires_at']}",
                event["exempt"] and f"except {' '.join(event['exempt'])}",
                f"{event['refusals']:,} refused",
            ]
            return f"HALT {event['actor']} ({', '.join(filter(None, terms))})"
        case "lift" if "honoured" in event:
            ignored = "" if event["honoured"] else ", NOT HONOURED"
            return f"LIFT {event['actor']} (ends {event['halt']}{ignored})"
        case "grant" if isinstance(event.get("rights"), list):
            rights = ", ".join(map(str, event["rights"]))
            return f"enrolled {event['name']} ({event['key']}: {rights})"
        case "retire":
            return f"retired {event.get('key')}"
        case "start" | "seal" as action:
            name = f" ({event['name']})" if event.get("name") else ""
            return f"{'started' if action == 'start' else 'sealed'} {event.get('session')}{name}"
        case "recover":
            return "NOTICED THAT THE LEDGER HAD LOST RECORDS"
        case other:
            return f"unknown action {other}"
