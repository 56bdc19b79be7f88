"""The example at the end of each command's help, and the words that its output uses."""

EXAMPLES = {
    "halt": "halt agent://crawler --reason 'off-task network calls' --wait",
    "lift": "lift agent://crawler --reason patched",
    "resume": "resume --reason contained --wait",
    "status": "status --format json",
    "tasks": "tasks --since 2h --actor agent://crawler",
    "gates forget": "gates forget web-7",
    "init": "init --ledger postgresql://admin@db.internal/treeship",
    "keys show": "keys show",
    "keys list": "keys list",
    "keys new": "keys new --out ann.pem --passphrase",
    "keys add": "keys add ed25519:PUBLIC_KEY --name ann --role operator",
    "keys retire": "keys retire ann",
    "keys rotate": "keys rotate --key-file ann.pem",
    "log": "log --kind blocked --actor agent://crawler --tail 20",
    "show": "show 42",
    "session status": "session status",
    "session list": "session list",
    "session start": "session start --name audit",
    "session close": "session close --out incident.cbor",
    "session export": "session export audit --out audit.cbor",
    "session prune": "session prune --older-than 90d --archive /var/archive",
    "verify": "verify incident.cbor --key ed25519:ROOT_KEY",
    "report": "report incident.cbor --out incident.html",
    "console": "console --port 8477",
    "tokens add": "tokens add ann --rights view,halt --for 12h",
    "tokens list": "tokens list",
    "tokens revoke": "tokens revoke ann",
    "check": "check agent://nightly --work batch",
    "hook install": "hook install claude-code",
    "hook uninstall": "hook uninstall codex",
    "drill": "drill http://127.0.0.1:8000",
    "proxy": "proxy http://127.0.0.1:9000 --agent agent://vendor",
    "watch": "watch rules.toml --notify https://hooks.example/halts",
}


def help_for(path: str) -> str:
    """A group shows that of its first command."""
    example = next(
        text for name, text in EXAMPLES.items() if f"{name} ".startswith(f"{path} ".lstrip())
    )
    glossary = "docs/glossary.md explains the words in the output."
    return f"\b\nExample:\n  treeship-a2a {example}\n\n{glossary}"
