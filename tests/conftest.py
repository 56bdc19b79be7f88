import json
import os
import shutil
from contextlib import ExitStack
from uuid import uuid4

import pytest
from hypothesis import settings
from support import isolation
from support.commands import ROOT, environment, output_of, python
from support.servers import proxy_to, serve_in_process, serve_in_thread

from treeship_a2a import Workspace
from treeship_a2a.gate.monitor import monitors

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TESTS_ALLOW_NO_SKIP"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the real home, workspace or agent hosts' settings."""
    directory = isolation.isolate(tmp_path, monkeypatch)
    yield directory
    for monitor in list(monitors.values()):
        monitor.close()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def workspace():
    return Workspace()


@pytest.fixture
def effects(tmp_path):
    """The directory in which the test agent leaves a file for each thing it does."""
    directory = tmp_path / "effects"
    directory.mkdir()
    return directory


@pytest.fixture
def stack():
    with ExitStack() as exits:
        yield exits


@pytest.fixture
def serve(stack):
    """Serve an app under uvicorn in this process, and return its URL."""
    return lambda app, **options: stack.enter_context(serve_in_thread(app, **options))


@pytest.fixture
def spawn(stack, effects):
    """Serve the test agent in a process of its own."""
    return lambda **options: stack.enter_context(serve_in_process(effects, **options))


@pytest.fixture
def proxy(stack):
    """Run the `proxy` command in front of a URL."""
    pytest.importorskip("aiohttp", reason="the proxy extra is not installed")
    return lambda *words, **env: stack.enter_context(proxy_to(*words, **env))


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg", reason="the postgres extra is not installed")
    from throwaway_postgres import ThrowawayPostgres, postgres_binaries

    if postgres_binaries() is None:
        pytest.skip("PostgreSQL's binaries are not installed")
    with ThrowawayPostgres() as server:
        yield server


@pytest.fixture
def database_url(postgres):
    import psycopg

    name = f"test_{uuid4().hex}"
    with psycopg.connect(postgres.url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return postgres.url(name)


@pytest.fixture(params=["sqlite", "postgres"])
def any_workspace(request, monkeypatch):
    """The default workspace, on each kind of ledger."""
    if request.param == "postgres":
        monkeypatch.setenv("TREESHIP_A2A_LEDGER", request.getfixturevalue("database_url"))
    workspace = Workspace()
    yield workspace
    workspace.close()


@pytest.fixture
def cli():
    """Run the command in this process; `support.commands.run` starts a real one."""
    from click.testing import CliRunner

    from treeship_a2a.cli.main import command

    class Cli:
        def __call__(self, *arguments, code=0, **options):
            words = list(map(str, arguments))
            result = CliRunner().invoke(command, words, catch_exceptions=False, **options)
            assert result.exit_code == code, result.output
            return result

        def json(self, *arguments, **options):
            return json.loads(self(*arguments, "--format", "json", **options).stdout)

    return Cli()


@pytest.fixture
def browser():
    from support.browser import open_browser

    with open_browser() as launched:
        yield launched


@pytest.fixture
def shared(database_url, cli):
    """The first operator's workspace."""
    assert cli.json("init", "--ledger", database_url)["status"] == "created"
    workspace = Workspace()
    yield workspace
    workspace.close()


@pytest.fixture
def replica(shared, database_url, cli, tmp_path):
    """The environment of a stateless replica."""
    key = tmp_path / "gate.pem"
    public = cli.json("keys", "new", "--out", key)["public_key"]
    cli("keys", "add", public, "--name", "replicas", "--role", "gate")
    return {
        "TREESHIP_A2A_HOME": tmp_path / "nowhere",
        "TREESHIP_A2A_LEDGER": database_url,
        "TREESHIP_A2A_ROOT": shared.root_key,
        "TREESHIP_A2A_KEY": key.read_text(),
    }


@pytest.fixture
def released(tmp_path):
    """The variables under which a process runs the released version."""
    directory = tmp_path / "released"
    shutil.unpack_archive(ROOT / "tests/fixtures/v1/release.zip", directory)
    variables = {"PYTHONPATH": f"{directory}:{environment()['PYTHONPATH']}"}
    source = "import treeship_a2a; print(treeship_a2a.__file__)"
    assert str(directory) in output_of(python(source, **variables))
    return variables
