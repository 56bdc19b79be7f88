"""The soak on PostgreSQL. One worker is behind a link that can be cut, one behind PgBouncer."""

import json
import time
from contextlib import ExitStack

from stage import free_port
from throwaway_postgres import ThrowawayPostgres

from support import databases
from support.commands import eventually
from support.ledgers import audit
from support.soak import Soak
from treeship_a2a import Workspace
from treeship_a2a.admin.status import give_halt, read_status
from treeship_a2a.settings import locate


class PostgresSoak(Soak):
    def __init__(self, directory, effects, seed, workers):
        servers = ExitStack()
        self.postgres = servers.enter_context(ThrowawayPostgres())
        #: Every client's address, which a failover points at the new primary.
        self.address = servers.enter_context(databases.Link(self.postgres.port))
        self.far = servers.enter_context(databases.Link(self.address.port))
        pooled = servers.enter_context(databases.pooler(self.postgres, via=self.address.port))
        self.ports = [self.address.port, self.far.port, pooled] + [self.address.port] * workers
        url = self.postgres.url(port=self.address.port)
        workspace = Workspace(locate(directory)._replace(ledger_url=url))
        self.key = (workspace.path / "key.pem").read_text()
        self.root = workspace.root_key
        super().__init__(workspace, effects, seed, workers)
        self.exits, running = servers, self.exits
        self.exits.enter_context(running)

    def start_worker(self):
        return super().start_worker(
            TREESHIP_A2A_HOME=self.effects / "nowhere",  # or it would see the operator's markers
            TREESHIP_A2A_LEDGER=self.postgres.url(port=self.ports.pop(0)),
            TREESHIP_A2A_ROOT=self.root,
            TREESHIP_A2A_KEY=self.key,
        )

    def faults(self):
        return [
            self.restart,
            self.freeze,
            self.cut_mid_insert,
            self.lock_the_ledger,
            self.stall_commits,
        ]

    def give(self, target):
        assert give_halt(self.workspace, target, 60, 0)["enforcement"]["confirmed"]

    def await_recovery(self):
        self.let_traffic_pass()
        eventually(lambda: not read_status(self.workspace)["outage"], 60)
        self.give(probe := f"agent://probe/{time.monotonic()}")
        self.workspace.lift(probe)

    def restart(self):
        with databases.restarted(self.postgres):
            self.let_traffic_pass()
        self.await_recovery()

    def freeze(self):
        with databases.frozen(self.postgres):
            eventually(
                lambda before=self.answers["unavailable"]: self.answers["unavailable"] > before
            )
        self.await_recovery()

    def cut_mid_insert(self):
        work, self.far.cut_at = self.start_long_work(), b"INSERT INTO treeship_records"
        eventually(lambda: self.far.is_cut, 60)
        self.stop_long_work(*work, timeout=2)
        self.far.mend()
        self.await_recovery()

    def lock_the_ledger(self):
        work = self.start_long_work()
        with databases.connect(self.postgres.url()) as holder:
            holder.execute(databases.TAKE_WRITE_LOCK)
            self.stop_long_work(*work)

    def stall_commits(self):
        work = self.start_long_work()
        with databases.awaiting_a_standby(self.postgres):
            self.stop_long_work(*work)

    def back_up(self):
        """A standby that falls behind at once."""
        link = self.exits.enter_context(databases.Link(self.postgres.port))
        standby = self.exits.enter_context(databases.standby_of(self.postgres, link.port))
        link.is_cut = True
        link.to = free_port()
        return standby

    def lose_the_ledger(self, old_copy):
        databases.execute(old_copy.url(), "SELECT pg_promote()")
        self.address.to = old_copy.port
        self.address.mend()
        self.await_recovery()
        self.stop_long_work(*self.start_long_work())
        return "were lost" in json.dumps(audit(self.workspace)["fault"])
