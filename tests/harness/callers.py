"""Clients that send a seeded mix of calls, record the replies, and compare the ledger with that record."""

import random
import threading
import time
from collections import Counter

from harness.deployments import host, request, shard
from shardsched.api import ErrorCode, Failed, Placed, Refused
from shardsched.model.errors import Unreachable

ROUTES = """
[route:fast]
flavor = fast.*
shard = fast
fallback = left
[route:any]
shard = left, right
"""
SHARDS = ("fast", "left", "right")
HOST_VCPU = 32
_POLICIES = {"anti-affinity": 2, "affinity": 8, "soft-anti-affinity": None}
# These errors mean that nothing was claimed, so the caller does not retry.
_FINAL_ERRORS = (ErrorCode.SHARD_UNAVAILABLE, ErrorCode.OVERLOADED)
_UNKNOWN_OUTCOME_ERRORS = (ErrorCode.DEADLINE_EXCEEDED, ErrorCode.UNREACHABLE)
_MAX_ATTEMPTS = 5
_MAX_GANG_SIZE = 8


def fleet_for(requests):
    """Return a fleet that is full after about two thirds of the given number of requests."""
    names = [f"h{number}" for number in range(max(6, requests * 2 // 3 // HOST_VCPU))]
    aggregates = [shard(name, names[index :: len(SHARDS)]) for index, name in enumerate(SHARDS)]
    return {"hosts": [host(name, vcpu=HOST_VCPU) for name in names], "aggregates": aggregates}


class RequestBudget:
    """The number of requests that callers may still send.

    It is granted in parts, so that the load lasts as long as the faults.
    """

    def __init__(self):
        self._changed = threading.Condition()
        self._left, self._is_final = 0, False

    def grant(self, count, *, final=False):
        with self._changed:
            self._left, self._is_final = self._left + count, final
            self._changed.notify_all()

    def take(self, wanted):
        """Wait for and take at least one request from the budget. Return 0 when the budget is finally exhausted."""
        with self._changed:
            self._changed.wait_for(lambda: self._left or self._is_final)
            taken = min(wanted, self._left)
            self._left -= taken
            self._changed.notify_all()
            return taken

    def wait_until_left(self, count, seconds):
        with self._changed:
            self._changed.wait_for(lambda: self._left <= count, seconds)


class Caller:
    """One client. No other caller uses its instance names, so its record says exactly where each instance must be."""

    def __init__(self, name, client, seed):
        self._name, self._client = name, client
        self._random = random.Random(f"{seed} {name}")
        self._numbers = iter(range(1 << 62))
        self._freed = []
        self._queued = []
        self.placed_requests = []
        self.outcomes, self.errors = Counter(), Counter()
        self.violations = []
        self.longest_delay = 0.0

    def run(self, budget):
        while count := budget.take(self._random.choice([1] * 9 + [self._random.randint(2, 20)])):
            requests = [self._new_request() for _ in range(count)]
            if self._random.random() < (0.5 if 1 < count <= _MAX_GANG_SIZE else 0.1):
                self._submit(requests)
            else:
                self._schedule(requests)
            if self._queued and self._random.random() < 0.2:
                self._follow_up(self._queued.pop(0), cancel=self._random.random() < 0.3)
            if self.placed_requests and self._random.random() < 0.2:
                self._release()
            if self.placed_requests and self._random.random() < 0.05:
                self._repeat()
        while self._queued:
            self._follow_up(self._queued.pop(), cancel=True)

    def _new_request(self):
        rng = self._random
        instances = [self._new_name() for _ in range(rng.choice([1] * 5 + [rng.randint(2, 4)]))]
        fields = {"id": f"req-{self._name}-{next(self._numbers)}"}
        if rng.random() < 0.3:
            fields["flavor"] = {"name": "fast.small"}
        if rng.random() < 0.15:
            policy, limit = rng.choice(list(_POLICIES.items()))
            # All callers use the same group names, so that they also race for groups.
            fields["group"] = {"name": f"{policy}-{rng.randrange(20)}", "policy": policy, "max_per_host": limit}
        return request(*instances, vcpu=rng.choice([1, 1, 1, 2]), **fields)

    def _new_name(self):
        """Return an instance name.

        Released names are reused, because a late duplicate of the release would then do harm.
        """
        return self._freed.pop() if self._freed else f"vm-{self._name}-{next(self._numbers)}"

    def _schedule(self, requests):
        for sent, decision in zip(requests, self._decisions(requests), strict=True):
            if isinstance(decision, Placed):
                self.outcomes["placed"] += 1
                self.placed_requests.append((sent, _hosts(decision)))
                if set(_hosts(decision)) != set(sent["instances"]):
                    self.violations.append(f"{sent} was answered with {decision}")
            elif isinstance(decision, Refused):
                self.outcomes["refused"] += 1
            else:
                self.outcomes["failed"] += 1
                if decision.error not in _FINAL_ERRORS:
                    self.violations.append(f"{sent['id']} ended in {decision}")

    def _submit(self, requests):
        """Submit the requests one at a time. A short list forms a gang."""
        is_gang = 1 < len(requests) <= _MAX_GANG_SIZE
        gang = {"gang": {"name": f"gang-{requests[0]['id']}", "size": len(requests)}} if is_gang else {}
        requests = [sent | gang for sent in requests]
        for sent in requests:
            for _ in range(_MAX_ATTEMPTS):
                [ticket] = self._call_with_retries(self._client.submit, [sent])
                if ticket.status != "error":
                    break
            else:
                self.violations.append(f"{sent['id']} was not accepted: {ticket}")
        self.outcomes["submitted"] += len(requests)
        self._queued += [requests] if is_gang else [[sent] for sent in requests]

    def _follow_up(self, unit, *, cancel):
        ids = [sent["id"] for sent in unit]
        tickets = self._call_with_retries(self._client.cancel if cancel else self._client.outcome, ids)
        statuses = {ticket.status.value for ticket in tickets}
        if statuses == {"placed"}:
            self.outcomes["gangs placed" if unit[1:] else "placed from the queue"] += 1
            self.placed_requests += zip(unit, map(_hosts, tickets), strict=True)
        elif statuses == {"waiting"} and not cancel:
            self._queued.append(unit)
        elif statuses == {"cancelled"} and cancel:
            self.outcomes["cancelled"] += len(unit)
        else:
            self.violations.append(f"{ids} were accepted together, and are {sorted(statuses)}")

    def _repeat(self):
        sent, hosts = self._random.choice(self.placed_requests)
        if "gang" in sent:
            return
        [decision] = self._decisions([sent])
        self.outcomes["repeated"] += 1
        if not isinstance(decision, Placed) or _hosts(decision) != hosts:
            self.violations.append(f"{sent['id']} was placed on {hosts}, and its repeat got {decision}")

    def _release(self):
        sent, _ = self.placed_requests.pop(self._random.randrange(len(self.placed_requests)))
        self._call_with_retries(self._client.release, sent["instances"])
        self.outcomes["released"] += 1
        self._freed += sent["instances"]

    def _decisions(self, requests):
        """Schedule the requests, and retry each one whose outcome is unknown, as every client must."""
        decisions, unresolved = {}, requests
        for _ in range(_MAX_ATTEMPTS):
            if len(unresolved) == 1:
                answers = [self._call_with_retries(self._client.schedule, unresolved[0])]
            else:
                answers = self._call_with_retries(self._client.schedule_many, unresolved)
            decisions |= {sent["id"]: answer for sent, answer in zip(unresolved, answers, strict=True)}
            self.errors.update(str(answer.error) for answer in answers if isinstance(answer, Failed))
            unresolved = [
                sent for sent in unresolved if getattr(decisions[sent["id"]], "error", "") in _UNKNOWN_OUTCOME_ERRORS
            ]
            if not unresolved:
                break
        return [decisions[sent["id"]] for sent in requests]

    def _call_with_retries(self, method, argument):
        started = time.monotonic()
        for _ in range(_MAX_ATTEMPTS):
            try:
                answer = method(argument)
            except Unreachable:
                self.errors["no answer"] += 1
            else:
                self.longest_delay = max(self.longest_delay, time.monotonic() - started)
                return answer
        raise AssertionError(f"{method.__name__} got no answer in {_MAX_ATTEMPTS} calls")


def _hosts(decision):
    return {placement.instance: placement.host for placement in decision.placements}


def violations(callers, cloud):
    """Return each way in which the ledger differs from the callers' records or violates a guarantee."""
    found = [violation for caller in callers for violation in caller.violations]
    placed_requests = [held for caller in callers for held in caller.placed_requests]
    reported = {instance: at for _, hosts in placed_requests for instance, at in hosts.items()}
    rows = list(_allocations(cloud.ledger))
    ledger = {row.instance: row.host for row in rows}
    found += [
        f"{name} was answered with {at}, and the ledger has {ledger.get(name)}"
        for name, at in reported.items()
        if ledger.get(name) != at
    ]
    found += [f"{name} is placed {n} times" for name, n in Counter(row.instance for row in rows).items() if n > 1]
    found += [f"{row.instance} of {row.request_id} is left claimed" for row in rows if row.instance not in reported]
    found += [f"{entry.requests[0].id} is left in the queue" for entry in cloud.ledger.queue_waiters()]
    found += [f"audit: {finding.message}" for finding in cloud.findings()]
    return found + _broken_rules(placed_requests, cloud.ledger.hosts().items)


def _allocations(ledger):
    page = ledger.allocations()
    yield from page.items
    while page.marker:
        page = ledger.allocations(page.marker)
        yield from page.items


def _broken_rules(placed_requests, host_rows):
    """Check capacity and groups from the replies alone, independently of the audit."""
    used, groups = Counter(), {}
    for sent, hosts in placed_requests:
        for at in hosts.values():
            used[at] += sent["resources"]["VCPU"]
        if group := sent.get("group"):
            groups.setdefault((group["name"], group["policy"]), Counter()).update(hosts.values())
    found = [f"{at} was promised {vcpu} VCPU" for at, vcpu in used.items() if vcpu > HOST_VCPU]
    found += [
        f"{row.name} was promised {used[row.name]} VCPU, and counts {row.used}"
        for row in host_rows
        if row.used.get("VCPU", 0) != used[row.name]
    ]
    for (name, policy), members in groups.items():
        limit = _POLICIES[policy]
        if (limit and max(members.values()) > limit) or (policy == "affinity" and len(members) > 1):
            found.append(f"the group {name} is on {dict(members)}")
    return found
