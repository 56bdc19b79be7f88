"""A pooler in front of the throwaway PostgreSQL, and its ways to fail."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
from stage import free_port, wait_for_port


def pgbouncer_binary():
    return shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")


@contextmanager
def pooler(postgres):
    """PgBouncer in transaction mode. Yields its port."""
    from throwaway_postgres import as_unprivileged

    port, directory = free_port(), postgres.directory
    (directory / "users").write_text(f'"admin" "{postgres.password}"\n')
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = scram-sha-256\nauth_file = {directory}/users\n"
        "pool_mode = transaction\ndefault_pool_size = 8\nmax_client_conn = 500\n"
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
def suspended(process):
    """A gate's process that hears of nothing meanwhile."""
    process.send_signal(signal.SIGSTOP)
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
