"""The console in Chromium, as its user sees it."""

import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from support.clients import claiming, post

expect.set_options(timeout=20_000)
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}


@contextmanager
def opened(browser, url, **options):
    """A page that may raise no error, break no policy and load nothing from elsewhere."""
    page, faults = browser.new_context(**options).new_page(), []
    origin = "/".join(url.split("/")[:3])
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
    page.goto(url)
    yield page
    page.context.close()
    assert faults == []


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def give_halt(page, actor, **fields):
    for name, value in {"actor": actor, **fields}.items():
        page.locator(f"#{name}").fill(value)
    press(page, "Halt this actor")
    if actor == "*":
        page.get_by_label("I mean everyone").check()
    press(page, "Give the halt")


def says(page, selector, text):
    expect(page.locator(selector)).to_contain_text(text)


@contextmanager
def traffic(url, pause=0.1):
    done = threading.Event()

    def send():
        for number in range(10_000):
            post(url, "touch a", claiming(f"agent://flood/{number}"))
            if done.wait(pause):
                return

    (thread := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def nginx_binary():
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@contextmanager
def nginx(directory, server_block):
    temporary = " ".join(
        f"{name}_temp_path {directory};"
        for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    Path(directory, "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}\n"
        f"http {{ access_log off; {temporary} {server_block} }}"
    )
    with subprocess.Popen([nginx_binary(), "-p", directory, "-c", "nginx.conf"]) as process:
        try:
            yield process
        finally:
            process.kill()
