"""What stands around the throwaway PostgreSQL, and its ways to fail."""

import copy
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from uuid import uuid4

import psutil
from stage import free_port, wait_for_port

from support.commands import ROOT, eventually, output_of, python

TAKE_WRITE_LOCK = "SELECT pg_advisory_lock(x'7472656573686970'::bigint)"
LOCKS = {
    "advisory": TAKE_WRITE_LOCK,
    "table": "BEGIN; LOCK treeship_records IN EXCLUSIVE MODE",
    "both tables": "BEGIN; LOCK treeship_records, treeship_gates IN SHARE MODE",
    "even reads": "BEGIN; LOCK treeship_records",
}
GUIDE = (ROOT / "docs/deployment.md").read_text()
GRANTS, IN_SCHEMA = re.findall(r"```sql\n(.*?)```", GUIDE, re.DOTALL)


def pgbouncer_binary():
    return shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")


@contextmanager
def pooler(postgres, size=8, via=None):
    """PgBouncer in transaction mode. Yields its port."""
    from throwaway_postgres import as_unprivileged

    port, directory = free_port(), postgres.directory
    (directory / "users").write_text(f'"admin" "{postgres.password}"\n')
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={via or postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {directory}/users\n"
        f"pool_mode = transaction\ndefault_pool_size = {size}\nmax_client_conn = 500\n"
    )
    command = [pgbouncer_binary(), directory / "pgbouncer.ini"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **as_unprivileged()) as process:
        try:
            wait_for_port(port, process)
            yield port
        finally:
            process.kill()


def _signal_all(postgres, number):
    server = psutil.Process(postgres.process.pid)
    server.send_signal(signal.SIGSTOP)  # so that it starts no child behind our back
    family = [*server.children(), server]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return family


@contextmanager
def frozen(postgres):
    _signal_all(postgres, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal_all(postgres, signal.SIGCONT)


@contextmanager
def suspended(process, sparing=None):
    """A gate's process that hears of nothing meanwhile, and has not the lock of `sparing`."""
    with sparing.writer.appending("halt") if sparing else nullcontext():
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def killed(postgres):
    family = _signal_all(postgres, signal.SIGKILL)
    postgres.process.wait()
    psutil.wait_procs(family, 2)
    try:
        yield
    finally:
        postgres.start()


@contextmanager
def restarted(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


def connect(url):
    import psycopg

    return psycopg.connect(url, autocommit=True)


def execute(url, statement):
    with connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def as_gate(database_url, statements=GRANTS):
    """Run the documented statements for a new role. Returns its name and URL."""
    role = f"gate_{uuid4().hex}"
    execute(database_url, re.sub(r"treeship_gate\b", role, statements).replace("…", "secret"))
    return role, re.sub("admin:.*@", f"{role}:secret@", database_url)


@contextmanager
def holding(workspace, lock):
    """Yields the words by which the holder should be named."""
    if lock == "sqlite":
        source = """
            import sqlite3, sys
            ledger = sqlite3.connect(sys.argv[1])
            ledger.execute("BEGIN IMMEDIATE")
            print(flush=True)
            sys.stdin.read()
        """
        with python(source, workspace.location.ledger_file) as holder:
            holder.stdout.readline()
            yield str(holder.pid) * os.path.exists("/proc/locks")
            output_of(holder)
    else:
        with connect(workspace.reader.config.ledger_url) as holder:
            holder.execute(LOCKS[lock])
            yield f"pid {holder.info.backend_pid}"


@contextmanager
def standby_of(postgres, port=None):
    """A real streaming replica, which follows `postgres` through `port`."""
    from throwaway_postgres import as_unprivileged

    standby = copy.copy(postgres)
    standby.port, standby.directory = (
        free_port(),
        Path(tempfile.mkdtemp(prefix="treeship-standby-")),
    )
    if as_unprivileged():
        shutil.chown(standby.directory, "nobody")
    command = [postgres._binaries / "pg_basebackup", "-D", standby.directory / "data", "-R", "-N"]
    command += ["-c", "fast", "-d", postgres.url(port=port)]
    subprocess.run(command, check=True, **as_unprivileged())
    standby.start()
    try:
        yield standby
    finally:
        standby.__exit__()


@contextmanager
def awaiting_a_standby(postgres):
    """Every commit waits for a synchronous standby that is away."""

    def name(standby):
        execute(postgres.url(), f"ALTER SYSTEM SET synchronous_standby_names = '{standby}'")
        execute(postgres.url(), "SELECT pg_reload_conf()")
        execute(postgres.url(), "SELECT pg_sleep(0.2)")

    name("away")
    try:
        yield
    finally:
        name("")


class Link:
    """A TCP proxy on loopback that can lose all traffic silently, as a partition does."""

    def __init__(self, to):
        self.to, self.is_cut = to, False
        #: It is cut in the middle of the next message that has these bytes.
        self.cut_at = None
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.mend()

    def mend(self):
        ends, self._sockets, self.is_cut, self.cut_at = self._sockets, [], False, None
        for end in ends:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                try:
                    self._sockets.append(far := socket.create_connection(("127.0.0.1", self.to)))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.is_cut:
                if self.cut_at and self.cut_at in data:
                    self.is_cut, data = True, data[: len(data) // 2]
                sink.sendall(data)
        with suppress(OSError):
            if not self.is_cut:
                sink.shutdown(socket.SHUT_RDWR)
