"""A PostgreSQL server on loopback that lasts as long as a `with` block."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import psycopg
from stage import free_port


def postgres_binaries() -> Path | None:
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    return next((Path(initdb).resolve().parent for initdb in found if initdb), None)


def as_unprivileged() -> dict[str, Any]:
    """Arguments for Popen: PostgreSQL refuses to run as root."""
    return {"user": "nobody", "cwd": "/"} if os.name == "posix" and os.geteuid() == 0 else {}


class ThrowawayPostgres:
    password = "throwaway-secret"  # noqa: S105

    def __enter__(self) -> Self:
        binaries = postgres_binaries()
        if binaries is None:
            raise SystemExit("this needs PostgreSQL's initdb and postgres installed")
        self._binaries, self.port = binaries, free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="treeship-postgres-"))
        (self.directory / "password").write_text(self.password)
        if as_unprivileged():
            shutil.chown(self.directory, "nobody")
        options = ["--username=admin", f"--pwfile={self.directory}/password", "--encoding=UTF8"]
        options += ["--auth=scram-sha-256", "--no-locale", "--no-sync"]
        command = [binaries / "initdb", *options, self.directory / "data"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **as_unprivileged())
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.directory)

    def url(self, database: str = "postgres", port: int | None = None) -> str:
        return f"postgresql://admin:{self.password}@127.0.0.1:{port or self.port}/{database}"

    def start(self) -> None:
        settings = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "200"]
        command = [self._binaries / "postgres", "-D", self.directory / "data", *settings]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **as_unprivileged())
        for _ in range(600):
            try:
                return psycopg.connect(self.url()).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError("PostgreSQL did not start")

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
