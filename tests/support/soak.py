"""Several workers under mixed traffic, while orders alternate and things break."""

import asyncio
import json
import os
import random
import re
import sqlite3
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from math import inf
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import httpx
import psutil
from a2a.helpers import new_task_from_user_message, new_text_message
from starlette.applications import Starlette
from starlette.routing import Route

from support.agent import Worker, echo, make_handler, make_routes
from support.clients import claiming, http, post, rpc_body
from support.commands import eventually, run
from support.ledgers import audit, back_up, overwrite_ledger, refusals
from support.servers import proxy_to, serve_in_process
from support.traces import keep_marking, length
from support.watching import watching
from treeship_a2a import HaltMiddleware, TreeshipError, Workspace
from treeship_a2a.admin.status import give_halt

ACTORS = [f"agent://soak/{number}" for number in range(3)]
STANDING = "agent://standing"
NOT_GIVEN, AFTER_CONFIRMATION = "halts that could not be given", "effects after a confirmation"
HARMED = "other actors' tasks harmed"
RULE = '[[rule]]\nname = "busy"\nactor = "agent://*"\nstarted = 100\nwindow = "1m"\n'
MUST_BE_ZERO = (
    *("admitted inside a halt", "receipts not stored", "chain faults"),
    *(NOT_GIVEN, AFTER_CONFIRMATION, HARMED),
)


def work_on(trace):
    """In this thread and in a shell, until someone creates the trace's `.done`."""
    done = trace.with_suffix(".done")
    loop = 'while [ ! -e "$2" ] && kill -0 $PPID; do printf s >> "$1"; sleep 0.05; done'
    with subprocess.Popen(["sh", "-c", loop, "sh", trace, done]):
        keep_marking(trace, SimpleNamespace(is_set=done.exists))


def goes_on(trace):
    """Whether both the thread and the shell do."""
    before = length(trace)
    for _ in range(100):
        if {*trace.read_text()[before:]} == {"s", "x"}:
            return True
        time.sleep(0.05)
    return False


class Replier(Worker):
    """Leaves no task in the SDK's store, so that any growth in memory is ours."""

    async def execute(self, context, event_queue):
        name = context.get_user_input()
        if name.startswith("long "):
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            await asyncio.to_thread(work_on, self.effects / name)
        self.mark(name)
        await event_queue.enqueue_event(new_text_message("done"))


def make_app():
    """The worker. A POST to /clock steps its wall clock, and never the machine's."""
    offset, real_time, real_time_ns = [0], time.time, time.time_ns
    time.time = lambda: real_time() + offset[0]
    time.time_ns = lambda: real_time_ns() + offset[0] * 10**9

    async def step_clock(request):
        offset[0] = await request.json()
        return await echo(request)

    effects = os.environ["EFFECTS"]
    routes = make_routes(make_handler(effects, Replier(effects)))
    app = Starlette(routes=[Route("/clock", step_clock, methods=["POST"]), *routes])
    if not os.environ.get("UNGUARDED"):
        app.add_middleware(HaltMiddleware)
    return app


class Soak:
    """On SQLite. `postgres_soak.py` has the faults of the other ledger."""

    def __init__(self, workspace, effects, seed, workers):
        self.workspace, self.effects, self.random = workspace, Path(effects), random.Random(seed)
        self.exits, self.done = ExitStack(), threading.Event()
        self.workers = [self.start_worker() for _ in range(workers)]
        at = "--workspace", workspace.path
        self.proxy = self.exits.enter_context(
            proxy_to(Soak.start_worker(self, UNGUARDED=1).url, *at)
        )
        (rules := self.effects.with_name("soak.toml")).write_text(RULE)
        self.watch = self.exits.enter_context(watching(rules, *at))
        #: The ids of the receipts that were in the ledger when it was pruned.
        self.stored = set()
        #: (target, when `halt` returned, when `lift` was called)
        self.halted = []
        self.admitted, self.handed_out, self.answers = [], set(), Counter()
        self.stops = Counter(dict.fromkeys([NOT_GIVEN, AFTER_CONFIRMATION, HARMED], 0))

    def start_worker(self, **env):
        options = {"factory": "support.soak:make_app", "stderr": subprocess.DEVNULL}
        return self.exits.enter_context(serve_in_process(self.effects, **options, **env))

    def faults(self):
        return [self.kill_a_worker, self.fill_the_disk, self.lock_the_ledger, self.step_the_clock]

    def prune(self):
        at, archive = ("--workspace", self.workspace.path), self.workspace.path / "archive"
        assert run("session", "start", *at).returncode == 0
        self.stored.update(each.id for each in refusals(self.workspace))
        done = run("session", "prune", "--older-than", "0s", "--archive", archive, *at)
        assert done.returncode == 0, done.stderr

    def stop_one_of_two(self):
        _, bystanders = self.start_long_work()
        self.stop_long_work(*self.start_long_work())
        for trace in filter(Path.exists, bystanders):
            self.stops["other actors' tasks beside a halt"] += 1
            self.stops[HARMED] += not goes_on(trace)
        for trace in bystanders:
            trace.with_suffix(".done").touch()

    def start_long_work(self):
        """A thread on each worker that admits it. Returns their actor and their traces."""
        actor, traces = f"agent://long/{uuid4().hex}", []
        for worker in self.workers:
            traces.append(trace := self.effects / f"long {uuid4().hex}")
            post(worker.url, trace.name, claiming(actor), returnImmediately=True)
        return actor, traces

    def stop_long_work(self, actor, traces, timeout=6):
        """As an operator would, from a new process's view, and in the midst of a fault."""
        try:
            with closing(Workspace(self.workspace.path, create=False)) as operator:
                state = give_halt(operator, actor, timeout, 0)["enforcement"]
        except TreeshipError:
            self.stops[NOT_GIVEN] += 1
            return
        self.stops["waits that exited 0" if state["confirmed"] else "waits that exited 1"] += 1
        if state["confirmed"]:
            before = sum(map(length, traces))
            self.let_traffic_pass()
            time.sleep(0.05)
            self.stops[AFTER_CONFIRMATION] += sum(map(length, traces)) - before
            self.stops["long tasks stopped"] += sum(trace.exists() for trace in traces)

    def send_one(self, chance):
        name, actor = uuid4().hex, chance.choice([*ACTORS, STANDING])
        body = rpc_body(name, chance.choice(["SendMessage", "SendStreamingMessage"]))
        path, body = chance.choice([("/", body), ("/rest/message:send", body["params"])])
        began, text = time.monotonic(), ""
        with suppress(httpx.TransportError):
            url, headers = (
                chance.choice([*self.workers, self.proxy]).url,
                {"A2A-Version": "1.0", **claiming(actor)},
            )
            text = http.post(url + path, json=body, headers=headers).text
        self.handed_out.update(re.findall(r'"treeship_receipt_id": ?"(\w+)"', text))
        refusal = re.search(r'"treeship_refusal": ?"(\w+)"', text)
        self.answers[refusal[1] if refusal else "served" if text else "no answer"] += 1
        with suppress(FileNotFoundError):
            (self.effects / name).unlink()
            self.admitted.append((actor, began, time.monotonic()))

    def send_traffic(self, seed):
        chance = random.Random(seed)
        for _ in range(200_000):
            if self.done.wait(0.002):
                return
            self.send_one(chance)

    def let_traffic_pass(self, requests=40):
        target = self.answers.total() + requests
        eventually(lambda: self.answers.total() >= target, timeout=90)

    def give(self, target):
        self.workspace.halt(target)

    @contextmanager
    def halt_of(self, target):
        self.give(target)
        began = time.monotonic()
        yield
        self.halted.append((target, began, time.monotonic()))
        self.workspace.lift(target)

    def kill_a_worker(self):
        number = self.random.randrange(1, len(self.workers))  # the first is watched for growth
        self.workers[number].process.kill()
        self.workers[number] = self.start_worker()

    def fill_the_disk(self):
        processes = [psutil.Process(worker.process.pid) for worker in self.workers]
        limits = processes[0].rlimit(psutil.RLIMIT_FSIZE)
        for process in processes:
            process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
        self.let_traffic_pass()
        for process in processes:
            process.rlimit(psutil.RLIMIT_FSIZE, limits)

    def lock_the_ledger(self):
        work = self.start_long_work()
        with closing(sqlite3.connect(self.workspace.location.ledger_file, timeout=30)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            self.stop_long_work(*work)
            self.let_traffic_pass(30)

    def step_the_clock(self):
        for worker in self.workers:
            http.post(worker.url + "/clock", json=self.random.choice([-86400, -1, 0, 5, 86400]))

    def back_up(self):
        return back_up(self.workspace, self.effects.with_name("old-copy"))

    def lose_the_ledger(self, old_copy):
        """Delete it, then put back an old copy. Returns whether the loss was reported."""
        self.workspace.close()
        self.workspace.location.ledger_file.unlink()
        self.let_traffic_pass()
        overwrite_ledger(self.workspace, old_copy)
        self.let_traffic_pass()
        self.workspace = Workspace(self.workspace.path)
        return bool(eventually(lambda: "were lost" in json.dumps(audit(self.workspace)["fault"])))

    def admitted_inside_a_halt(self):
        return sum(
            target in ("*", actor) and start <= began and ended <= end
            for target, start, end in self.halted
            for actor, began, ended in self.admitted
        )

    def memory(self):
        worker = psutil.Process(self.workers[0].process.pid)
        return worker.memory_info().rss, worker.num_threads(), worker.num_fds()

    def run(self, rounds, steady_rounds):
        old_copy = self.back_up()
        self.give(STANDING)
        self.halted.append((STANDING, time.monotonic(), inf))
        faults, memory, steady_memory = self.faults(), [], []
        for _ in range(rounds):
            for fault in self.random.sample(faults, len(faults)):
                with self.halt_of(self.random.choice(ACTORS)):
                    fault()
                    self.let_traffic_pass()
                self.stop_one_of_two()
                for _ in range(5):
                    with self.halt_of(self.random.choice([*ACTORS, "*"])):
                        self.let_traffic_pass(20)
                    self.let_traffic_pass(20)
            self.prune()
            memory.append(self.memory())
        # A gate keeps every order by design, so growth from anything else shows only without them.
        with self.halt_of(ACTORS[0]):
            for _ in range(steady_rounds):
                for fault in self.random.sample(faults, len(faults)):
                    fault()
                    self.let_traffic_pass(500)
                steady_memory.append(self.memory())
        handed_out = set(self.handed_out)
        self.stored.update(each.id for each in refusals(self.workspace))
        counts = {
            "halts that watch told": len(self.watch.told("halt")),
            "receipts handed out": len(handed_out),
            "receipts not stored": len(handed_out - self.stored),
            "chain faults": int(not audit(self.workspace)["ok"]),
            "loss reported": self.lose_the_ledger(old_copy),
        }
        with self.halt_of("*"):
            self.let_traffic_pass()
        return {**counts, "memory": {"with orders": memory, "with no new orders": steady_memory}}


def soak(state, *, rounds, steady_rounds=0):
    seeds = [state.random.random() for _ in range(6)]
    senders = [threading.Thread(target=state.send_traffic, args=[seed]) for seed in seeds]
    with state.exits:
        for sender in senders:
            sender.start()
        try:
            counts = state.run(rounds, steady_rounds)
        finally:
            state.done.set()
            for sender in senders:
                sender.join()
    inside = {"halts": len(state.halted), "admitted inside a halt": state.admitted_inside_a_halt()}
    return {**state.answers, **inside, **state.stops, **counts}
