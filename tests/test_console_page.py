"""The console's page in headless Chromium: giving orders, and saying whether it is stopped."""

import re
import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from stage import free_port, wait_for_port
from support.agent import guarded_app
from support.clients import as_user, outcome
from support.commands import ROOT, eventually
from support.console import PHONE, give_halt, nginx, nginx_binary, opened, press, says
from support.databases import suspended
from support.ledgers import records
from support.servers import serve_in_thread
from support.traces import start

from treeship_a2a.admin import fleet
from treeship_a2a.admin.tokens import TOKEN_RIGHTS, Tokens
from treeship_a2a.console import create_app

CRAWLER = "agent://crawler"


@pytest.fixture
def visit(browser, serve):
    def visit(workspace, rights=TOKEN_RIGHTS, **options):
        secret = Tokens(workspace.path).add("-".join(rights), rights)
        return pages.enter_context(
            opened(browser, f"{serve(create_app())}/#token={secret}", **options)
        )

    with ExitStack() as pages:
        yield visit


def test_an_incident(any_workspace, spawn, effects, visit):
    urls, page = [spawn().url, spawn().url], visit(any_workspace)
    one, _ = (start(url, "steps", f"t{number}", "crawler") for number, url in enumerate(urls))
    says(page, "#headline", "Nothing is halted. 2 gates running.")
    assert "token" not in page.url
    press(page, f"Stop {one}")
    says(page, "#order-facts", "It would stop 1 running task")
    press(page, "Give the halt")
    eventually((effects / f"cancel.{one}").exists)
    says(page, "#tasks", "1 running")

    page.get_by_label("Expires").select_option("1h")
    give_halt(page, CRAWLER, reason="off task")
    says(page, "#outcome", f"Halt of {CRAWLER} given, and confirmed")
    expect(page.locator("#banner")).to_have_class("banner good")
    assert [page.locator(f"#{name}").input_value() for name in ("reason", "duration")] == ["", ""]
    assert (any_workspace.halts()[-1].reason, outcome(urls[0], effects, as_user("crawler"))) == (
        "off task",
        "halted",
    )
    any_workspace.lift(CRAWLER)
    says(page, "#outcome", "has since ended")
    press(page, "Sign out")
    page.get_by_label("Token").fill(
        f"http://a/#token={Tokens(any_workspace.path).add('bo', ['view'])}"
    )
    press(page, "Sign in")
    says(page, "#limits", "This token may not halt. This token may not lift.")
    expect(page.locator("#outcome")).to_be_hidden()
    expect(page.get_by_role("button", name="Halt everyone")).to_be_disabled()
    assert page.get_by_role("button", name="Lift").count() == 0


def test_a_lift_ends_the_halt_that_was_picked(workspace, visit):
    brief = workspace.halt(CRAWLER, "brief", duration="1h")
    workspace.halt(CRAWLER, "for good")
    page = visit(workspace)
    page.locator("#halts li", has_text="for good").get_by_role("button", name="Lift").click()
    says(page, "#order-facts", re.compile(r"Still standing after it.*\(brief\)"))
    press(page, "Lift the halt")
    says(page, "#outcome", "It is halted by")
    assert workspace.halts() == [brief]


def test_no_second_tap_gives_an_order(workspace, visit):
    workspace.halt(CRAWLER)
    page = visit(workspace, **PHONE)

    def tap_twice(name):
        target = page.get_by_role("button", name=name).first
        expect(target).to_be_enabled()
        target.scroll_into_view_if_needed()
        box = target.bounding_box()
        for _ in range(2):
            page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    tap_twice("Halt everyone")
    page.wait_for_timeout(800)
    expect(page.get_by_role("button", name="Give the halt")).to_be_disabled()
    page.keyboard.press("Escape")
    tap_twice("Lift agent")
    assert len(records(workspace, "halt.v1")) == 1
    tap_twice("Lift the halt")
    says(page, "#outcome", "was lifted")
    page.keyboard.press("Escape")
    page.get_by_label("Expires").select_option("1h")
    page.locator("#actor").fill(CRAWLER)
    tap_twice("Halt this actor")
    tap_twice("Give the halt")
    says(page, "#outcome", "given")
    assert [each.action for each in records(workspace, "halt.v1")] == ["halt", "lift", "halt"]


def test_a_repeat_and_a_narrower_halt_with_no_gap(workspace, serve, effects, visit):
    url, page = serve(guarded_app(effects)), visit(workspace)
    workspace.halt("*", "breach", halted_by="ann")
    give_halt(page, "*")
    says(page, "#outcome", "given by ann (breach), until it is lifted")
    press(page, "Change everyone")
    give_halt(page, "*", exempt="human://ops")
    says(page, "#headline", "Stopped: everyone except human://ops is halted")
    assert [each.action for each in records(workspace, "halt.v1")] == ["halt", "halt", "lift"]
    assert [outcome(url, effects, as_user(name)) for name in ("ops", "b")] == ["served", "halted"]


def test_a_change_keeps_the_terms_and_lifts_nothing_else(workspace, serve, effects, visit):
    serve(guarded_app(effects))
    old = workspace.halt(CRAWLER, "why", scope="loops-only", duration="1h", issue_ref="INC")
    page = visit(workspace)
    press(page, "Change agent")
    give_halt(page, "agent://other")
    says(page, "#outcome", "Halt of agent://other given")
    assert old in workspace.halts()
    press(page, f"Change {CRAWLER}")
    give_halt(page, CRAWLER, exempt="human://ops")
    says(page, "#outcome", "except human://ops given")
    (new,) = [halt for halt in workspace.halts() if halt.actor == CRAWLER]
    assert (new.scope, new.expires_at, new.reason) == (old.scope, old.expires_at, "why")
    assert workspace.reader.book.orders[new.id].meta["issue_ref"] == "INC"
    press(page, f"Change {CRAWLER}")
    workspace.lift(CRAWLER)
    expect(page.get_by_role("button", name="Halt everyone")).to_be_visible()


def test_green_says_whom_it_is_not_about(workspace, serve, effects, visit):
    serve(guarded_app(effects))
    workspace.halt("agent://acme/*", exempt_agents=["agent://svc"])
    page = visit(workspace)
    says(page, "#headline", "Stopped: agent://acme/* except agent://svc is halted")
    workspace.halt("agent://acme/one")
    says(page, "#headline", "2 halts standing, 1 with exemptions")
    press(page, "Lift agent://acme/*")
    says(page, "#order-facts", "Still standing after it: the halt of agent://acme/one")
    press(page, "Cancel")
    page.evaluate("location.hash = 'actor=agent://crawler'")
    says(page, "#headline", f"{CRAWLER} is NOT halted")
    assert page.locator(".good:visible").count() == 0


def test_approvals_are_shown(workspace, cli, tmp_path, visit):
    public = cli.json("keys", "new", "--out", tmp_path / "ann")["public_key"]
    cli("keys", "add", public, "--name", "ann", "--role", "operator")
    page = visit(workspace)
    give_halt(page, CRAWLER, approvals="2")
    press(page, "Lift agent")
    press(page, "Approve the lift")
    says(page, "#halts", "1 of 2 approvals to lift: token:view-halt-lift (key root)")
    assert len(workspace.halts()) == 1


def test_it_is_never_green_while_work_may_go_on(workspace, spawn, effects, visit, monkeypatch):
    monkeypatch.setattr(fleet, "LIVE_FOR", 3)
    frozen, healthy, page = spawn(TREESHIP_A2A_HOST="far"), spawn(), visit(workspace)
    start(frozen.url, "steps", "a", "crawler")
    with suspended(frozen.process):
        says(page, "#headline", "1 gate fell silent")
        give_halt(page, CRAWLER)
        says(page, "#outcome", "NOT confirmed")
        says(page, "#banner", re.compile("NOT KNOWN.*far: gate, silent for", re.DOTALL))
    says(page, "#headline", "Stopped:")
    task_id = start(healthy.url, "stubborn", "b", "other")
    workspace.halt("agent://other")
    says(page, "#banner", re.compile(f"NOT STOPPED.*task {task_id}: executor", re.DOTALL))
    (effects / "b.go").touch()
    workspace.location.ledger_file.unlink()
    says(page, "#headline", re.compile("NOT KNOWN.*cannot be read.*touch HALT"))
    assert page.locator(".good:visible").count() == 0


def test_a_token_that_only_halts(workspace, serve, effects, visit):
    outcome(serve(guarded_app(effects)), effects, as_user("crawler"))
    page = visit(workspace, ["halt"])
    give_halt(page, "agent://crawlr")
    says(page, "#outcome", "matches nobody seen")
    expect(page.locator("#outcome")).to_have_class("card warn")
    assert CRAWLER not in page.locator("#outcome").inner_text()
    Tokens(workspace.path).revoke("halt")
    says(page, "#sign-in-error", "was revoked")


def test_a_lost_connection_and_a_token_that_expires(workspace, browser, cli):
    with ExitStack() as pages:
        with serve_in_thread(create_app()) as url:
            secret = cli.json("tokens", "add", "a", "--rights", "view,halt")["token"]
            page = pages.enter_context(opened(browser, f"{url}/#token={secret}"))
            says(page, "#headline", "No gate is running")
        says(page, "#connection", "Connection lost")
        says(page, "#headline", "NOT KNOWN: the console cannot be reached")
        give_halt(page, CRAWLER)
        says(page, "#outcome", re.compile("NOT KNOWN whether the halt was given.*Give it again"))
        workspace.halt("*")
        with serve_in_thread(create_app(), port=int(url.rpartition(":")[2])):
            says(page, "#headline", "everyone is halted")
            brief = cli.json("tokens", "add", "b", "--rights", "view", "--for", "3s")["token"]
            page.goto(f"{url}/#token={brief}")
            says(page, "#who", "b, until")
            says(page, "#sign-in-error", "has expired")
    assert "expired" in cli("tokens", "list").stdout


@pytest.mark.skipif(not nginx_binary(), reason="nginx is not installed")
def test_behind_the_documented_tls_proxy(workspace, serve, browser, tmp_path):
    subject = ["-subj", "/CN=localhost", "-keyout", "console.key", "-out", "console.pem"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    block = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/console.md").read_text(), re.DOTALL)[1]
    block = block.replace("443", f"127.0.0.1:{(port := free_port())}").replace(
        "/etc/ssl", str(tmp_path)
    )
    secret = Tokens(workspace.path).add("ann", TOKEN_RIGHTS)
    with nginx(tmp_path, block.replace("http://127.0.0.1:8477", serve(create_app()))) as process:
        wait_for_port(port, process)
        with opened(
            browser, f"https://127.0.0.1:{port}/#token={secret}", ignore_https_errors=True
        ) as page:
            give_halt(page, CRAWLER)
            says(page, "#halts", CRAWLER)
            workspace.halt("*")
            says(page, "#headline", "everyone is halted")
