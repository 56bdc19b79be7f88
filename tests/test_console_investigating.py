"""Finding out what happened, from the console's page and from the report."""

import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount
from support.agent import guarded_app
from support.clients import as_user, claiming, outcome, post
from support.commands import eventually
from support.console import PHONE, opened, press, says, traffic
from support.ledgers import records, refusals, refuse, sql
from support.traces import halt, start

from treeship_a2a import Workspace
from treeship_a2a.admin.tokens import TOKEN_RIGHTS, Tokens
from treeship_a2a.console import create_app

HOSTILE = "agent://<img/src=x/onerror=alert(1)>"


@pytest.fixture
def visit(workspace, browser, serve):
    url = serve(Starlette(routes=[Mount("/console", create_app())]))
    link = f"{url}/console/#token={Tokens(workspace.path).add('ann', TOKEN_RIGHTS)}"
    with ExitStack() as pages:
        yield lambda address=link, **options: pages.enter_context(
            opened(browser, address, **options)
        )


@pytest.mark.parametrize("device", [{}, PHONE], ids=["mouse", "touch"])
def test_nothing_moves_under_the_pointer(workspace, serve, effects, visit, device):
    workspace.halt("*")
    with traffic(serve(guarded_app(effects))):
        page = visit(**device)
        first = page.locator("#feed button").first
        says(page, "#headline", "Stopped")
        for _ in range(3):
            page.locator("#feed").hover()
            first.hover()  # only now that the list holds still does it stay in view
            box, name = first.bounding_box(), first.get_attribute("aria-label")
            says(page, "#newer", "Show the new ones")
            point = box["x"] + 5, box["y"] + 5
            page.touchscreen.tap(*point) if device else page.mouse.click(*point)
            says(page, "#receipt-words", name.removeprefix("Receipt "))
            page.keyboard.press("Escape")
            page.wait_for_timeout(600)
            assert page.evaluate("document.activeElement.ariaLabel") == name
            press(page, "Show the new ones")
            expect(first).not_to_have_attribute("aria-label", name)


def test_an_actors_page_filters_and_pages(workspace, serve, effects, visit, cli):
    url = serve(guarded_app(effects, agent="agent://billing"))
    done = post(url, "touch a", as_user("ann")).json()["result"]["task"]["id"]
    stopped = start(url, "steps", "b", "ann")
    halt(workspace, "billing", reason="runaway")
    workspace.halt("agent://unrelated")
    for name in ["ann"] * 60 + ["bob"] * 60:
        assert outcome(url, effects, as_user(name)) == "halted"
    eventually(lambda: all(row["ended_at"] for row in workspace.tasks(since="1h")["tasks"]))
    page = visit()
    says(page, "#plot-caption", "2 admitted, 121 refused")
    assert page.locator("#plot line.halt").count() == 2
    page.goto(page.url.partition("#")[0] + "#actor=agent%3A%2F%2Fann")
    page.reload()
    says(page, "#ran", re.compile(f"{stopped}.*stopped.*{done}.*completed"))
    says(page, "#plot-caption", "2 admitted, 61 refused")
    press(page, "Show older")
    expect(page.locator("#feed li")).to_have_count(11)
    page.get_by_label("Stage").select_option("running")
    expect(page.locator("#feed li")).to_have_count(1)
    assert "stage=running" in page.url
    press(page, "Receipt")
    says(
        page,
        "#receipt-words",
        re.compile(
            r"agent://ann \(authenticated\) had a running task stopped, under the halt of agent://billing.*runaway"
        ),
    )
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    _, _, file, *key = page.locator("#receipt-words code").inner_text().split()
    download.value.save_as(file)
    assert "verified: receipt" in cli("verify", file, *key).stdout


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_odd_text_on_a_phone(workspace, serve, effects, visit, scheme):
    url = serve(guarded_app(effects))
    workspace.halt("*", "نمی\u200cشود 👩\u200d💻\u3000\u202e" + "long " * 790)
    for end in ("one", "two", "three"):
        outcome(url, effects, claiming(HOSTILE + "x" * 500 + end))
    sql(
        workspace,
        "UPDATE records SET record = ? WHERE seq = ?",
        b"junk",
        refusals(workspace)[0].seq,
    )
    page = visit(**PHONE, color_scheme=scheme)
    says(page, "#feed", re.compile("<img.*three.*name only claimed.*two.*damaged record"))
    says(page, "#halts", "نمی\u200cشود 👩\u200d💻\u3000\\u202e")
    assert page.locator("#halts li").bounding_box()["height"] < 300
    assert (page.locator("img").count(), page.evaluate("document.documentElement.scrollWidth")) == (
        0,
        390,
    )
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")


def test_the_report_tells_an_outsider_what_happened(
    workspace, spawn, effects, cli, browser, tmp_path
):
    server = spawn(TREESHIP_ACTOR="agent://billing")
    outcome(server.url, effects, as_user("ann"))
    eventually(lambda: records(workspace, "activity.v1"))
    start(server.url, "steps", "a", "ann")
    halt(workspace, "billing", reason="it ran away", halted_by="bo")
    outcome(server.url, effects, claiming("agent://cy"))
    server.process.terminate()
    server.process.wait(20)
    (workspace.path / "HALT").touch()
    refuse("agent://other")
    cli("report", "--out", tmp_path / "a.html")
    cli(
        "report",
        "--out",
        tmp_path / "b.html",
        "--key",
        Workspace(tmp_path / "other").root_key,
        code=1,
    )
    page = browser.new_context(**PHONE).new_page()
    page.goto((tmp_path / "a.html").as_uri())
    story = "bo .* halted agent://billing.*it ran away.*at least 1 task.*"
    story += "1 gate that logged it had applied it "
    says(
        page,
        "#summary",
        re.compile(
            story
            + "within.*stopped 1 running task, and refused 1 request.*STILL STANDING.*halt-file"
        ),
    )
    says(page, "#refused", re.compile("agent://cy.*claimed.*halt of agent://billing"))
    says(page, "#timeline", "first refusal under a halt from halt-file")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.goto((tmp_path / "b.html").as_uri())
    says(page, "#refused", "Not known")
