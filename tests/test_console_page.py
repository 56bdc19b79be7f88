"""The console's page, in headless Chromium."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from a2a.utils.errors import UnsupportedOperationError
from playwright.sync_api import expect
from support.agent import guarded_app
from support.clients import as_user, claiming, connect, outcome, send
from support.servers import serve_in_thread

from treeship_a2a.admin.tokens import TOKEN_RIGHTS, Tokens
from treeship_a2a.console import create_app

HOSTILE = "agent://<img/src=x/onerror=alert(1)>"
expect.set_options(timeout=20_000)


@pytest.fixture
def secret(workspace):
    return Tokens(workspace.path).add("ann", TOKEN_RIGHTS)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
    yield page
    assert errors == []


def work(url, name):
    async def call():
        async with connect(url, headers=as_user("crawler")) as client:
            await send(client, f"touch {name}")

    with ThreadPoolExecutor(1) as thread:  # Playwright has this one's loop
        thread.submit(asyncio.run, call()).result()


def test_halt_see_the_receipt_and_lift(workspace, serve, effects, page, secret):
    agent, console, requested = serve(guarded_app(effects)), serve(create_app()), []
    page.on("request", lambda request: requested.append(request.url))
    work(agent, "before")
    page.goto(f"{console}/#token={secret}")
    expect(page.locator("#headline")).to_have_text("Nothing is halted · 1 of 1 gate up to date")
    assert secret not in page.url

    page.get_by_role("button", name="agent://crawler").click()
    page.locator("#reason").fill("off task")
    page.get_by_label("Expires").select_option("1h")
    page.get_by_role("button", name="Halt this actor").click()
    expect(page.locator("#outcome")).to_contain_text("Halt of agent://crawler recorded")
    expect(page.locator("#halts")).to_contain_text("by token:ann")
    expect(page.locator("#gates")).to_contain_text("enforcing")
    (halt,) = workspace.halts()
    assert (halt.reason, bool(halt.expires_at)) == ("off task", True)
    with pytest.raises(UnsupportedOperationError) as refused:
        work(agent, "during")

    page.get_by_role("button", name=refused.value.data["treeship_receipt_id"]).click()
    expect(page.locator("#receipt-verdict")).to_contain_text("Verifies under")
    expect(page.locator("#receipt-fields")).to_contain_text(halt.id)
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#plot-caption")).to_contain_text("1 refusal in the last")

    page.get_by_role("button", name="Lift agent://crawler").click()
    page.get_by_role("button", name="Keep halted").click()
    assert workspace.halts() == [halt]
    page.get_by_role("button", name="Lift agent://crawler").click()
    page.get_by_role("button", name="Lift the halt").click()
    expect(page.locator("#halts")).to_have_text("Nothing is halted.")
    work(agent, "after")
    assert {file.name for file in effects.iterdir()} == {"before", "after"}
    assert all(url.startswith(console) for url in requested)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_by_keyboard_at_phone_width_with_hostile_text(
    workspace, serve, effects, page, secret, scheme
):
    agent = serve(guarded_app(effects))
    page.set_viewport_size({"width": 340, "height": 700})
    page.emulate_media(color_scheme=scheme)
    page.goto(serve(create_app()))
    for attempt in ("wrong", secret):
        page.keyboard.type(attempt + "\n")
        expect(page.locator("#sign-in-error")).to_contain_text("unknown")
    expect(page.locator("#headline")).to_contain_text("Nothing is halted")
    for _ in range(12):
        if page.evaluate("document.activeElement.id") != "halt-all":
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#headline")).to_contain_text("Everyone is halted")

    assert outcome(agent, effects, claiming(HOSTILE + "x" * 500)) == "halted"
    expect(page.locator("#feed")).to_contain_text(HOSTILE)
    expect(page.locator("#recent")).to_contain_text(HOSTILE)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")


def test_it_says_when_the_connection_is_lost_and_recovers(workspace, page, secret):
    with serve_in_thread(create_app()) as url:
        page.goto(f"{url}/#token={secret}")
        expect(page.locator("#headline")).to_contain_text("no gate is running")
    expect(page.locator("#connection")).to_be_visible()
    page.get_by_role("button", name="Halt everyone").click()
    expect(page.locator("#outcome")).to_contain_text("may NOT have been given")
    workspace.halt("*")
    with serve_in_thread(create_app(), port=int(url.rpartition(":")[2])):
        expect(page.locator("#connection")).to_be_hidden()
        expect(page.locator("#headline")).to_contain_text("Everyone is halted")


def test_a_viewer_is_offered_no_order(workspace, serve, page):
    workspace.halt("*")
    page.goto(f"{serve(create_app())}/#token={Tokens(workspace.path).add('v', ['view'])}")
    expect(page.locator("#halts")).to_contain_text("everyone")
    expect(page.get_by_role("button", name="Halt everyone")).to_be_disabled()
    assert page.get_by_role("button", name="Lift").count() == 0
