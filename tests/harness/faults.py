"""A fault run: callers send their mix while services are killed and frozen, and the servers restarted."""

import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from harness import callers
from shardsched.api import Client

CONFIG = f"[router]\nroutes = fast, any\ntimeout = 30\n{callers.ROUTES}"
ROUTERS = WORKERS_A_SHARD = 2
CLIENTS, CALLERS = 4, 16


class Fault(NamedTuple):
    """`action` is kill, stop (in good order) or freeze. `seconds` pass before the target is started or woken."""

    action: str
    target: str
    seconds: float = 0.0

    def __str__(self):
        return f"{self.action} {self.target}" + (f" for {self.seconds:g} s" if self.seconds else "")


# A lease and an idle transaction last 3 s, silence is borne for 4 s, and a request's deadline is 30 s.
SHORT, LONG, PAST_DEADLINE = 1.5, 6.0, 33.0
_OF_SERVICES = [
    Fault(action, target, seconds)
    for target in ("worker", "router")
    for action, seconds in (("kill", 0), ("kill", 0), ("stop", 0), ("freeze", SHORT), ("freeze", 3.5), ("freeze", LONG))
]
_OF_SERVERS = [Fault(action, target) for target in ("database", "broker") for action in ("kill", "stop")]

BRIEF_PLAN = [
    [Fault("kill", "worker"), Fault("freeze", "router", LONG), Fault("freeze", "worker", SHORT)],
    [Fault("kill", "router"), Fault("freeze", "worker", LONG), Fault("kill", "database")],
    [Fault("kill", "broker"), Fault("freeze", "router", SHORT)],
]


def full_plan(seed):
    """Rounds of faults that strike together. Each kind of fault comes at least twice."""
    choose = random.Random(seed)
    rounds = [[fault, choose.choice(_OF_SERVICES)] for fault in _OF_SERVICES + _OF_SERVERS * 2]
    rounds += [[fault] for fault in _OF_SERVICES]
    rounds += [[Fault("freeze", "worker", PAST_DEADLINE), Fault("freeze", "router", PAST_DEADLINE)]]
    choose.shuffle(rounds)
    return rounds


class Result(NamedTuple):
    outcomes: Counter
    errors: Counter
    longest_delay: float
    violations: list


class _Services:
    """The processes of a deployment, and the servers under it, as things to break."""

    def __init__(self, cloud, servers, seed):
        self._cloud, self._servers, self._random = cloud, servers, random.Random(seed)
        workers = [("worker", "--shard", name) for name in callers.SHARDS] * WORKERS_A_SHARD
        self._commands = [("router",)] * ROUTERS + workers
        self._running = [cloud.start(*command) for command in self._commands]

    def wait_until_serving(self):
        """Fails if a process has ended by itself."""
        for process in self._running:
            self._cloud.wait_for_log(process, "Serving the ")

    def victims(self, faults):
        """A different process for each fault."""
        free = self._random.sample(range(len(self._commands)), len(self._commands))
        chosen = [None] * len(faults)
        for position, fault in enumerate(faults):
            if fault.target not in self._servers:
                chosen[position] = next(slot for slot in free if self._commands[slot][0] == fault.target)
                free.remove(chosen[position])
        return chosen

    def inflict(self, fault, slot, before_mending):
        if slot is None:
            server = self._servers[fault.target]
            server.kill() if fault.action == "kill" else server.stop()
            before_mending()
            server.start()
            return
        process = self._running[slot]
        process.send_signal({"kill": signal.SIGKILL, "stop": signal.SIGTERM, "freeze": signal.SIGSTOP}[fault.action])
        time.sleep(fault.seconds)
        before_mending()
        if fault.action == "freeze":
            process.send_signal(signal.SIGCONT)
        else:
            process.wait(90)
            self._running[slot] = self._cloud.start(*self._commands[slot])

    def drain(self):
        """Routers first, so that whatever copy of a call is still on its way has had its chance to do harm."""
        for processes in (self._running[:ROUTERS], self._running[ROUTERS:]):
            for process in processes:
                process.terminate()
            for process in processes:
                assert process.wait(90) == 0, process.log.read_text()[-4000:]


def run(cloud, broker, database, requests, plan, seed, tell=lambda _faults: None):
    """`cloud` must have been made with CONFIG. Each round gets a share of the requests before, during and after it."""
    services = _Services(cloud, {"broker": broker, "database": database}, seed)
    services.wait_until_serving()
    cloud.client.report(callers.fleet_for(requests))
    clients = [cloud.enter_context(Client(cloud.transport_url)) for _ in range(CLIENTS)]
    crowd = [callers.Caller(str(number), clients[number % CLIENTS], seed) for number in range(CALLERS)]
    allowance, share = callers.Allowance(), requests // len(plan) // 4
    with ThreadPoolExecutor(CALLERS) as calling, ThreadPoolExecutor() as breaking:
        calls = [calling.submit(caller.run, allowance) for caller in crowd]
        left = requests
        try:
            for faults in plan:
                tell(faults)
                allowance.grant(3 * share)
                # Strike when the callers are at full speed.
                allowance.wait_until_left(2 * share, 60)
                part = share // len(faults)
                strikes = [
                    breaking.submit(services.inflict, fault, slot, lambda part=part: allowance.grant(part))
                    for fault, slot in zip(faults, services.victims(faults), strict=True)
                ]
                for strike in strikes:
                    strike.result()
                left -= 3 * share + part * len(faults)
                services.wait_until_serving()
                allowance.wait_until_left(0, 60)
        finally:
            allowance.grant(left, final=True)
        for call in calls:
            call.result()
    services.drain()
    return Result(
        sum((caller.outcomes for caller in crowd), Counter()),
        sum((caller.errors for caller in crowd), Counter()),
        max(caller.longest_delay for caller in crowd),
        callers.violations(crowd, cloud),
    )
