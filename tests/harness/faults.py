"""Runs a mixed workload while services and servers are killed and frozen, and while their connections go silent."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness import callers
from harness.silent_proxy import SilentProxy
from shardsched.api import Client

CONFIG = f"[router]\nroutes = fast, any\ntimeout = 30\n{callers.ROUTES}"
ROUTERS = WORKERS_PER_SHARD = 2
CLIENTS, CALLERS = 4, 16


class Fault(NamedTuple):
    """One fault. The target is restarted or resumed after `seconds`.

    `action` is kill, stop (gracefully), freeze, or silence, after which a server's open connections never answer again.
    """

    action: str
    target: str
    seconds: float = 0.0

    def __str__(self):
        return f"{self.action} {self.target}" + (f" for {self.seconds:g} s" if self.seconds else "")


# A worker's lease and an idle transaction last 3 s, a silent worker is fenced after 4 s, and a request times out after
# 30 s.
SHORT, LONG, PAST_DEADLINE = 1.5, 6.0, 33.0
_SERVICE_FAULTS = [
    Fault(action, target, seconds)
    for target in ("worker", "router")
    for action, seconds in (("kill", 0), ("kill", 0), ("stop", 0), ("freeze", SHORT), ("freeze", 3.5), ("freeze", LONG))
]
_SERVER_FAULTS = [Fault(action, target) for target in ("database", "broker") for action in ("kill", "stop", "silence")]
# The longer freeze of the broker outlasts its connections' heartbeats.
_SERVER_FAULTS += [Fault("freeze", "broker", LONG), Fault("freeze", "broker", 20), Fault("freeze", "database", LONG)]

BRIEF_PLAN = [
    [
        Fault("kill", "worker"),
        Fault("freeze", "router", LONG),
        Fault("freeze", "worker", SHORT),
        Fault("silence", "database"),
        Fault("freeze", "broker", 3.5),
    ],
    [Fault("kill", "router"), Fault("freeze", "worker", LONG), Fault("kill", "database")],
    [Fault("kill", "broker"), Fault("freeze", "router", SHORT)],
]


def full_plan(seed):
    """Return rounds of simultaneous faults. Each kind of fault occurs at least twice."""
    rng = random.Random(seed)
    rounds = [[fault, rng.choice(_SERVICE_FAULTS)] for fault in _SERVICE_FAULTS + _SERVER_FAULTS * 2]
    rounds += [[fault] for fault in _SERVICE_FAULTS]
    rounds += [[Fault("freeze", "worker", PAST_DEADLINE), Fault("freeze", "router", PAST_DEADLINE)]]
    rng.shuffle(rounds)
    return rounds


class Result(NamedTuple):
    outcomes: Counter
    errors: Counter
    longest_delay: float
    violations: list


class _Services:
    """Injects faults into a deployment's processes, broker and database."""

    def __init__(self, cloud, servers, seed):
        self._cloud, self._servers, self._random = cloud, servers, random.Random(seed)
        workers = [("worker", "--shard", name) for name in callers.SHARDS] * WORKERS_PER_SHARD
        self._commands = [("router",)] * ROUTERS + workers
        self._proxies = {name: cloud.enter_context(SilentProxy(server.port)) for name, server in servers.items()}
        cloud.database_url = self._proxies["database"].url_for(cloud.database_url)
        cloud.transport_url = self._proxies["broker"].url_for(cloud.transport_url)
        cloud.configure(CONFIG)
        self._running = [cloud.start(*command) for command in self._commands]

    def wait_until_serving(self):
        """Wait until every service is serving. Fail if one has exited unexpectedly."""
        for process in self._running:
            self._cloud.wait_for_log(process, "Serving the ")

    def choose_targets(self, faults):
        """Choose a different process for each fault."""
        free = self._random.sample(range(len(self._commands)), len(self._commands))
        chosen = [None] * len(faults)
        for position, fault in enumerate(faults):
            if fault.target not in self._servers:
                chosen[position] = next(slot for slot in free if self._commands[slot][0] == fault.target)
                free.remove(chosen[position])
        return chosen

    def inject(self, fault, slot, before_recovery):
        if slot is None:
            self._inject_into_server(fault, before_recovery)
            return
        process = self._running[slot]
        process.send_signal({"kill": signal.SIGKILL, "stop": signal.SIGTERM, "freeze": signal.SIGSTOP}[fault.action])
        time.sleep(fault.seconds)
        before_recovery()
        if fault.action == "freeze":
            process.send_signal(signal.SIGCONT)
        else:
            process.wait(90)
            self._running[slot] = self._cloud.start(*self._commands[slot])

    def _inject_into_server(self, fault, before_recovery):
        server = self._servers[fault.target]
        if fault.action == "silence":
            self._proxies[fault.target].silence_open_connections()
            before_recovery()
        elif fault.action == "freeze":
            with server.frozen():
                time.sleep(fault.seconds)
                before_recovery()
        else:
            server.kill() if fault.action == "kill" else server.stop()
            before_recovery()
            server.start()

    def drain(self):
        """Stop all services, routers first, so that any duplicate call still in flight reaches a worker."""
        for processes in (self._running[:ROUTERS], self._running[ROUTERS:]):
            for process in processes:
                process.terminate()
            for process in processes:
                assert process.wait(90) == 0, process.log.read_text()[-4000:]


def run(cloud, broker, database, requests, plan, seed, on_round=lambda _faults: None):
    """Run the plan on a deployment configured with CONFIG. Requests are sent before, during and after each round."""
    services = _Services(cloud, {"broker": broker, "database": database}, seed)
    services.wait_until_serving()
    cloud.client.report(callers.fleet_for(requests))
    clients = [cloud.enter_context(Client(cloud.transport_url)) for _ in range(CLIENTS)]
    all_callers = [callers.Caller(str(number), clients[number % CLIENTS], seed) for number in range(CALLERS)]
    budget, share = callers.RequestBudget(), requests // len(plan) // 4
    with ThreadPoolExecutor(CALLERS) as calling, ThreadPoolExecutor() as injecting:
        calls = [calling.submit(caller.run, budget) for caller in all_callers]
        left = requests
        try:
            for faults in plan:
                on_round(faults)
                budget.grant(3 * share)
                # Inject the faults when the callers are at full speed.
                budget.wait_until_left(2 * share, 60)
                part = share // len(faults)
                injections = [
                    injecting.submit(services.inject, fault, slot, lambda part=part: budget.grant(part))
                    for fault, slot in zip(faults, services.choose_targets(faults), strict=True)
                ]
                for injection in injections:
                    injection.result()
                left -= 3 * share + part * len(faults)
                services.wait_until_serving()
                budget.wait_until_left(0, 60)
        finally:
            budget.grant(left, final=True)
        for call in calls:
            call.result()
    services.drain()
    return Result(
        sum((caller.outcomes for caller in all_callers), Counter()),
        sum((caller.errors for caller in all_callers), Counter()),
        max(caller.longest_delay for caller in all_callers),
        callers.violations(all_callers, cloud),
    )
