"""Callers that send a seeded mix of work, keep their own record of the answers, and hold the ledger to it."""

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
# These say that nothing was claimed, so the caller takes them at their word and does not ask again.
_FINAL_ERRORS = (ErrorCode.SHARD_UNAVAILABLE, ErrorCode.OVERLOADED)
_OPEN_ERRORS = (ErrorCode.DEADLINE_EXCEEDED, ErrorCode.UNREACHABLE)
_MOST_REPEATS = 5
_LARGEST_GANG = 8


def fleet_for(requests):
    """A fleet that is full after about two thirds of so many requests."""
    names = [f"h{number}" for number in range(max(6, requests * 2 // 3 // HOST_VCPU))]
    aggregates = [shard(name, names[index :: len(SHARDS)]) for index, name in enumerate(SHARDS)]
    return {"hosts": [host(name, vcpu=HOST_VCPU) for name in names], "aggregates": aggregates}


class Allowance:
    """How many requests the callers may still send, so that the load lasts for as long as the faults do."""

    def __init__(self):
        self._changed = threading.Condition()
        self._left, self._is_final = 0, False

    def grant(self, count, *, final=False):
        with self._changed:
            self._left, self._is_final = self._left + count, final
            self._changed.notify_all()

    def take(self, wanted):
        """At least one, or none when no more will come."""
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
    """Only it knows its instances' names, so its record says exactly where each of them must be."""

    def __init__(self, name, client, seed):
        self._name, self._client = name, client
        self._random = random.Random(f"{seed} {name}")
        self._numbers = iter(range(1 << 62))
        self._freed = []
        self._queued = []
        self.holding = []
        self.outcomes, self.errors = Counter(), Counter()
        self.violations = []
        self.longest_delay = 0.0

    def run(self, allowance):
        while count := allowance.take(self._random.choice([1] * 9 + [self._random.randint(2, 20)])):
            requests = [self._new_request() for _ in range(count)]
            if self._random.random() < (0.5 if 1 < count <= _LARGEST_GANG else 0.1):
                self._submit(requests)
            else:
                self._schedule(requests)
            if self._queued and self._random.random() < 0.2:
                self._follow_up(self._queued.pop(0), cancel=self._random.random() < 0.3)
            if self.holding and self._random.random() < 0.2:
                self._release()
            if self.holding and self._random.random() < 0.05:
                self._repeat()
        while self._queued:
            self._follow_up(self._queued.pop(), cancel=True)

    def _new_request(self):
        choose = self._random
        instances = [self._new_name() for _ in range(choose.choice([1] * 5 + [choose.randint(2, 4)]))]
        fields = {"id": f"req-{self._name}-{next(self._numbers)}"}
        if choose.random() < 0.3:
            fields["flavor"] = {"name": "fast.small"}
        if choose.random() < 0.15:
            policy, most = choose.choice(list(_POLICIES.items()))
            # Shared by all callers, so that they race for the groups too.
            fields["group"] = {"name": f"{policy}-{choose.randrange(20)}", "policy": policy, "max_per_host": most}
        return request(*instances, vcpu=choose.choice([1, 1, 1, 2]), **fields)

    def _new_name(self):
        """A released name is used again, which is when a late copy of its release would do harm."""
        return self._freed.pop() if self._freed else f"vm-{self._name}-{next(self._numbers)}"

    def _schedule(self, requests):
        for asked, decision in zip(requests, self._decisions(requests), strict=True):
            if isinstance(decision, Placed):
                self.outcomes["placed"] += 1
                self.holding.append((asked, _hosts(decision)))
                if set(_hosts(decision)) != set(asked["instances"]):
                    self.violations.append(f"{asked} was answered with {decision}")
            elif isinstance(decision, Refused):
                self.outcomes["refused"] += 1
            else:
                self.outcomes["failed"] += 1
                if decision.error not in _FINAL_ERRORS:
                    self.violations.append(f"{asked['id']} ended in {decision}")

    def _submit(self, requests):
        """A few are a gang, whose members arrive apart."""
        is_gang = 1 < len(requests) <= _LARGEST_GANG
        gang = {"gang": {"name": f"gang-{requests[0]['id']}", "size": len(requests)}} if is_gang else {}
        requests = [asked | gang for asked in requests]
        for asked in requests:
            for _ in range(_MOST_REPEATS):
                [ticket] = self._answered(self._client.submit, [asked])
                if ticket.status != "error":
                    break
            else:
                self.violations.append(f"{asked['id']} was not accepted: {ticket}")
        self.outcomes["submitted"] += len(requests)
        self._queued += [requests] if is_gang else [[asked] for asked in requests]

    def _follow_up(self, together, *, cancel):
        ids = [asked["id"] for asked in together]
        tickets = self._answered(self._client.cancel if cancel else self._client.outcome, ids)
        statuses = {ticket.status.value for ticket in tickets}
        if statuses == {"placed"}:
            self.outcomes["gangs placed" if together[1:] else "placed from the queue"] += 1
            self.holding += zip(together, map(_hosts, tickets), strict=True)
        elif statuses == {"waiting"} and not cancel:
            self._queued.append(together)
        elif statuses == {"cancelled"} and cancel:
            self.outcomes["cancelled"] += len(together)
        else:
            self.violations.append(f"{ids} were accepted together, and are {sorted(statuses)}")

    def _repeat(self):
        asked, hosts = self._random.choice(self.holding)
        if "gang" in asked:
            return
        [decision] = self._decisions([asked])
        self.outcomes["repeated"] += 1
        if not isinstance(decision, Placed) or _hosts(decision) != hosts:
            self.violations.append(f"{asked['id']} was placed on {hosts}, and its repeat got {decision}")

    def _release(self):
        asked, _ = self.holding.pop(self._random.randrange(len(self.holding)))
        self._answered(self._client.release, asked["instances"])
        self.outcomes["released"] += 1
        self._freed += asked["instances"]

    def _decisions(self, requests):
        """A request whose fate is left open is repeated, as any caller must."""
        decisions, open_ones = {}, requests
        for _ in range(_MOST_REPEATS):
            if len(open_ones) == 1:
                answers = [self._answered(self._client.schedule, open_ones[0])]
            else:
                answers = self._answered(self._client.schedule_many, open_ones)
            decisions |= {asked["id"]: answer for asked, answer in zip(open_ones, answers, strict=True)}
            self.errors.update(str(answer.error) for answer in answers if isinstance(answer, Failed))
            open_ones = [asked for asked in open_ones if getattr(decisions[asked["id"]], "error", "") in _OPEN_ERRORS]
            if not open_ones:
                break
        return [decisions[asked["id"]] for asked in requests]

    def _answered(self, method, argument):
        started = time.monotonic()
        for _ in range(_MOST_REPEATS):
            try:
                answer = method(argument)
            except Unreachable:
                self.errors["no answer"] += 1
            else:
                self.longest_delay = max(self.longest_delay, time.monotonic() - started)
                return answer
        raise AssertionError(f"{method.__name__} got no answer in {_MOST_REPEATS} calls")


def _hosts(decision):
    return {placement.instance: placement.host for placement in decision.placements}


def violations(callers, cloud):
    """Each way in which the ledger differs from what the callers were told, or breaks a promise."""
    found = [violation for caller in callers for violation in caller.violations]
    holding = [held for caller in callers for held in caller.holding]
    told = {instance: at for _, hosts in holding for instance, at in hosts.items()}
    rows = list(_allocations(cloud.ledger))
    ledger = {row.instance: row.host for row in rows}
    found += [
        f"{name} was answered with {at}, and the ledger has {ledger.get(name)}"
        for name, at in told.items()
        if ledger.get(name) != at
    ]
    found += [f"{name} is placed {n} times" for name, n in Counter(row.instance for row in rows).items() if n > 1]
    found += [f"{row.instance} of {row.request_id} is left claimed" for row in rows if row.instance not in told]
    found += [f"{waiter.requests[0].id} is left in the queue" for waiter in cloud.ledger.waiting()]
    found += [f"audit: {finding.message}" for finding in cloud.findings()]
    return found + _broken_rules(holding, cloud.ledger.hosts().items)


def _allocations(ledger):
    page = ledger.allocations()
    yield from page.items
    while page.marker:
        page = ledger.allocations(page.marker)
        yield from page.items


def _broken_rules(holding, host_rows):
    """Counted from the answers alone, so that it does not rest on the audit."""
    used, groups = Counter(), {}
    for asked, hosts in holding:
        for at in hosts.values():
            used[at] += asked["resources"]["VCPU"]
        if group := asked.get("group"):
            groups.setdefault((group["name"], group["policy"]), Counter()).update(hosts.values())
    found = [f"{at} was promised {vcpu} VCPU" for at, vcpu in used.items() if vcpu > HOST_VCPU]
    found += [
        f"{row.name} was promised {used[row.name]} VCPU, and counts {row.used}"
        for row in host_rows
        if row.used.get("VCPU", 0) != used[row.name]
    ]
    for (name, policy), members in groups.items():
        most = _POLICIES[policy]
        if (most and max(members.values()) > most) or (policy == "affinity" and len(members) > 1):
            found.append(f"the group {name} is on {dict(members)}")
    return found
