"""Each interface on an empty ledger and on one with 1,000,000 refusals."""

import shutil
from functools import partial
from itertools import count

import httpx
from support.browser import open_browser
from support.servers import serve_in_thread

from benchmarks.measure import (
    add_refusals,
    command_time,
    compare,
    in_turns,
    postgres_server,
    report,
    seconds,
    shared_workspace,
    span,
)
from treeship_a2a import Gate, Workspace
from treeship_a2a.admin.tokens import TOKEN_RIGHTS, Tokens
from treeship_a2a.console import create_app
from treeship_a2a.ledger.base import Search

_names = (f"agent://new/{number}" for number in count())


def gate_start(workspace):
    gates = []
    elapsed = seconds(lambda: gates.append(Gate(workspace.path)))
    gates[0].close()
    return elapsed


def command(*words):
    return lambda workspace: command_time(*words, "--workspace", workspace.path)


def halt_command(workspace):
    return command("halt", next(_names))(workspace)


def halt_and_lift(workspace):
    actor = next(_names)
    return seconds(lambda: (workspace.halt(actor), workspace.lift(actor)))


WITH_A_TARGET = {
    "gate start": gate_start,
    "halt": halt_command,
    "halt list": command("halt", "list"),
    "hook": command("hook"),
}
OTHERS = {
    "Workspace.halt and lift": halt_and_lift,
    "status": command("status"),
    "check": command("check"),
    "log --kind halt": command("log", "--kind", "halt"),
    "session status": command("session", "status"),
}


def page_ready(browser, url):
    page = browser.new_page()

    def load():
        page.goto(url)
        page.wait_for_selector("#feed button")

    elapsed = seconds(load)
    page.close()
    return elapsed


def console(ledger, workspace):
    secret = Tokens(workspace.path).add(ledger, TOKEN_RIGHTS)
    headers = {"Authorization": f"Bearer {secret}"}
    with serve_in_thread(create_app(workspace)) as url, httpx.Client(headers=headers) as http:
        calls = {
            "POST halt": lambda: http.post(f"{url}/api/halt", json={"actor": next(_names)}),
            **{
                f"GET {path}": partial(http.get, f"{url}/api/{path}", timeout=60)
                for path in ("halts", "gates", "receipts", "receipts/500000")
            },
        }
        for name, call in calls.items():
            (elapsed,) = in_turns(9, partial(seconds, lambda call=call: call().raise_for_status()))
            report(f"{ledger}, console {name}", span(elapsed))
        if shutil.which("chromium"):
            with open_browser() as browser:
                (elapsed,) = in_turns(5, partial(page_ready, browser, f"{url}/#token={secret}"))
            report(f"{ledger}, console page ready", span(elapsed), elapsed < 1)


def measure(ledger, large, empty):
    for name, action in {**WITH_A_TARGET, **OTHERS}.items():
        rounds = 41 if action is gate_start else 9
        times = in_turns(rounds, partial(action, large), partial(action, empty))
        if name in WITH_A_TARGET:
            compare(f"{ledger}, {name}", *times, within=1.2)
        else:
            compare(f"{ledger}, {name}", *times)
    scans = {"log, no match": ("log", "--actor", "x")}
    for position in (10, 500_000, 940_000, 999_000):
        (row,) = large.reader.ledger.page(Search(after_seq=position - 1), 1)
        scans[f"show ID, of record {position:,}"] = ("show", row.id)
    for name, words in scans.items():
        times = (span(command(*words)(large)) for _ in range(2))
        report(f"{ledger}, {name}", ", and again ".join(times))
    console(ledger, large)


def run(workspace):
    add_refusals(workspace, 1_000_000)
    report("the ledger's size", f"{workspace.location.ledger_file.stat().st_size / 1e6:.0f} MB")
    measure("SQLite", workspace, Workspace(workspace.path.with_name("empty")))
    with postgres_server() as postgres:
        if postgres:
            report(
                "moving it to PostgreSQL",
                span(command("init", "--ledger", postgres.url())(workspace)),
            )
            measure("PostgreSQL", Workspace(), shared_workspace(postgres, workspace, "also_empty"))
