"""Runs a seeded random sequence of all operations, and checks the scheduler's guarantees after each step."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from harness.deployments import host, request, shard
from harness.machines import cpus_in, numa_host, pool
from harness.queues import PREEMPTING, ROUTES, pass_time
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.db.schema import claims

VCPU, QUOTA = 8, 12
CONFIG = f"""{PREEMPTING}random_seed = 1{ROUTES}[quota:shop]
limits = VCPU:{QUOTA}
"""
HOSTS = {"a": host("a"), "b": host("b"), "g": host("g"), "m": numa_host("m", cores=2)}
HOSTS_BY_FLAVOR = {"plain": "ab", "gpu": "gm", "spill": "abgm"}
WEIGHTS = {
    "schedule": 4,
    "submit": 5,
    "submit_member": 6,
    "repeat": 2,
    "cancel": 2,
    "release": 5,
    "release_victim": 4,
    "resize": 2,
    "move": 3,
    "confirm_or_revert": 3,
    "reschedule": 1,
    "toggle_host": 1,
    "wait": 1,
}


@dataclass
class Running:
    sent: dict
    host: str
    vcpu: int
    is_leased: bool
    target: tuple | None = None

    @property
    def claims(self):
        return [(self.host, self.vcpu), *filter(None, [self.target])]


class RandomOperations:
    """The sequence, on a deployment configured with CONFIG.

    `seen` counts the events, so that a test can check its coverage.
    """

    def __init__(self, cloud, seed):
        self._cloud, self._client, self._rng = cloud, cloud.client, random.Random(seed)
        self._numbers = itertools.count()
        self._running, self._queued, self._tickets, self._gangs = {}, {}, {}, {}
        self._disabled, self._new_victims, self._has_waited = set(), [], False
        self.seen = Counter()
        self._client.report({"hosts": list(HOSTS.values()), "aggregates": [shard("gpu", "gm")]})

    def step(self):
        [name] = self._rng.choices(list(WEIGHTS), WEIGHTS.values())
        self._has_waited = False
        getattr(self, f"_{name}")()
        self._read_outcomes()
        for check in (self._check_ledger, self._check_rules, self._check_victims, self._check_no_needless_waiting):
            check()

    def _new_request(self, **fields):
        rng, number = self._rng, next(self._numbers)
        names = [f"vm-{number}-{each}" for each in range(rng.choice([1, 1, 1, 2]))]
        fields = {"id": f"req-{number}", "project": rng.choice(["shop", "lab"]), **fields}
        fields |= {"priority": rng.choice([0, 0, 1, 5]), "flavor": {"name": rng.choice(list(HOSTS_BY_FLAVOR))}}
        sent = request(*names, vcpu=rng.choice([1, 1, 2, 2, 3, 4, 8]), **fields)
        policy = rng.choice(["affinity", "anti-affinity"])
        for chance, field, value in (
            (0.25, "group", {"name": policy, "policy": policy}),
            (0.2, "lease", 600),
            (0.3, "disruption_budget", {"name": "db", "max_unavailable": 1}),
            (0.25 * (sent["flavor"]["name"] == "gpu"), "cpu_pools", [pool(sent["resources"]["VCPU"])]),
        ):
            sent |= {field: value} if rng.random() < chance else {}
        return sent

    def _any(self, names):
        return self._rng.choice(sorted(names)) if names else None

    def _started(self, sent, placements):
        assert [each.instance for each in placements] == sent["instances"]
        for each in placements:
            assert each.host in set(HOSTS_BY_FLAVOR[sent["flavor"]["name"]]) - self._disabled
            self._running[each.instance] = Running(sent, each.host, sent["resources"]["VCPU"], "lease" in sent)

    def _succeeded(self, operation, decision):
        """Count the decision, and return whether the operation succeeded.

        If it did not, the ledger must be unchanged.
        """
        is_done = isinstance(decision, Placed)
        assert is_done or isinstance(decision, Refused) or decision.error is ErrorCode.CONFLICT, decision
        self.seen[operation if is_done else decision.error.value] += 1
        return is_done

    def _schedule(self):
        sent = self._new_request()
        if self._succeeded("schedule", decision := self._client.schedule(sent)):
            self._started(sent, decision.placements)

    def _submit(self, **fields):
        sent = self._new_request(**fields)
        [ticket] = self._client.submit([sent])
        assert ticket.status.is_open, ticket
        self._queued[sent["id"]] = sent

    def _submit_member(self):
        """Submit a gang member. Two gangs are incomplete at a time, so that their members interleave."""
        project = self._rng.choice(["shop", "lab"])
        gang = self._gangs.get(project)
        if not gang or sum(sent.get("gang") == gang for sent in self._queued.values()) in (0, gang["size"]):
            gang = self._gangs[project] = {"name": f"gang-{next(self._numbers)}", "size": self._rng.choice([2, 2, 3])}
        self._submit(gang=gang, project=project)

    def _repeat(self):
        if name := self._any(self._queued):
            assert [each.id for each in self._client.submit([self._queued[name] | {"id": "copy"}])] == [name]

    def _cancel(self):
        for name in self._rng.sample(sorted(self._queued), (len(self._queued) + 3) // 4):
            assert [each.status for each in self._client.cancel([name])] == ["cancelled"]
            del self._queued[name]
            self.seen["cancel"] += 1

    def _release(self, among=None):
        if name := self._any(self._running if among is None else among):
            assert self._client.release([name]).released == (name,)
            del self._running[name]

    def _release_victim(self):
        self._release({each.instance for ticket in self._tickets.values() for each in _unreleased_victims(ticket)})

    def _resize(self):
        vcpu, name = self._rng.randint(1, 6), self._any([n for n, each in self._running.items() if _is_plain(each)])
        if name and self._succeeded("resize", self._client.resize(name, {"VCPU": vcpu})):
            self._running[name].vcpu = vcpu

    def _move(self):
        if name := self._any([name for name, each in self._running.items() if not each.target]):
            instance = self._running[name]
            vcpu = self._rng.choice([instance.vcpu, 1, 3]) if _is_plain(instance) else instance.vcpu
            decision = self._client.move(name, resources={"VCPU": vcpu} if vcpu != instance.vcpu else None, lease=600)
            if self._succeeded("move", decision):
                instance.target = decision.placements[0].host, vcpu

    def _confirm_or_revert(self):
        if name := self._any([name for name, each in self._running.items() if each.target or each.is_leased]):
            instance = self._running[name]
            action = self._rng.choice(["confirm", "revert"]) if instance.target else "confirm"
            assert self._succeeded(action, *getattr(self._client, action)([name]))
            instance.host, instance.vcpu = instance.claims[-1 if action == "confirm" else 0]
            instance.target, instance.is_leased = None, False

    def _reschedule(self):
        if (name := self._any(self._running)) and self._succeeded(
            "reschedule", decision := self._client.reschedule(name)
        ):
            self._running[name].host = decision.placements[0].host

    def _toggle_host(self):
        name = self._any(self._disabled or HOSTS)
        self._disabled ^= {name}
        self._client.report({"hosts": [HOSTS[name] | {"enabled": name not in self._disabled}]})

    def _wait(self):
        """Advance time until every lease has expired. Nominations and incomplete gangs may also expire."""
        self._cloud.run_sql(claims.update().where(claims.c.expires_at.is_not(None)).values(expires_at=1))
        self.seen["lapse"] += self._cloud.ledger.expire(record_history=False)
        self._running = {name: each for name, each in self._running.items() if not each.is_leased}
        for each in self._running.values():
            each.target = None
        pass_time(self._cloud, self._rng.choice([70, 70, 400]))
        self._has_waited = True

    def _read_outcomes(self):
        """Read the tickets, and check that none is lost and that each gang is placed in one step."""
        before, self._tickets = self._tickets, {}
        placed = Counter()
        for ticket in self._client.outcome(list(self._queued)):
            sent = self._queued[ticket.id]
            if ticket.status.is_open:
                self._tickets[ticket.id] = ticket
                self.seen["victim" if ticket.victims else "held" if ticket.held else "open"] += 1
            elif self._queued.pop(ticket.id) and ticket.status == "placed":
                self._started(sent, ticket.placements)
                placed[ticket.gang] += 1
                self.seen["preemptor" if ticket.victims else "gang" if ticket.gang else "submit"] += 1
            else:
                assert (ticket.status, before[ticket.id].status, self._has_waited) == ("timed_out", "gathering", True)
                self.seen["timed_out"] += 1
        assert [gang for gang, count in placed.items() if gang and count != gang.size] == []
        assert [ticket.id for ticket in self._client.pending()] == list(self._queued)
        self._new_victims = [
            (ticket, new)
            for name, ticket in self._tickets.items()
            if ticket.held
            and (new := set(_unreleased_victims(ticket)) - set(before[name].victims if name in before else ()))
        ]

    def _check_ledger(self):
        rows = list(self._client.allocations())
        expected = [(name, *end) for name, each in self._running.items() for end in each.claims]
        assert sorted((row.instance, row.host, row.resources["VCPU"]) for row in rows) == sorted(expected)
        pinned = [cpu for row in rows for cpus in row.cpusets.values() for cpu in cpus_in(cpus)]
        assert len(pinned) == len(set(pinned))
        assert [each for each in self._cloud.findings() if each.level == "fault"] == []

    def _check_rules(self):
        assert max(self._used().values(), default=0) <= VCPU
        assert self._charged() <= QUOTA
        groups = {}
        for each in self._running.values():
            if group := each.sent.get("group"):
                groups.setdefault((each.sent["project"], group["policy"]), []).append([at for at, _ in each.claims])
        for (_, policy), members in groups.items():
            hosts = list(itertools.chain(*members))
            if policy == "anti-affinity":
                assert len(set(hosts)) == len(hosts)
            elif members[1:]:
                assert len(set(hosts)) == 1

    def _check_victims(self):
        for ticket, new in self._new_victims:
            gang_members = [each for each in self._tickets.values() if ticket.gang and each.gang == ticket.gang]
            names = {victim.instance for victim in ticket.victims}
            for victim in new:
                sent = self._running[victim.instance].sent
                assert sent["priority"] < max(each.priority for each in (ticket, *gang_members))
                if gang := sent.get("gang"):
                    assert {name for name, each in self._running.items() if each.sent.get("gang") == gang} <= names
            leaving = [self._running[victim.instance].sent for victim in new]
            assert max(Counter(it["project"] for it in leaving if "disruption_budget" in it).values(), default=0) <= 1

    def _check_no_needless_waiting(self):
        """Check that a request without constraints waits only if there is no capacity that it may use."""
        used = self._used()
        for name, ticket in self._tickets.items():
            sent = self._queued[name]
            others = [each for each in self._tickets.values() if each is not ticket and each.held]
            wanted, vcpu = len(sent["instances"]), sent["resources"]["VCPU"]
            reserved = sum(it.resources["VCPU"] * len(it.instances) for it in others if it.project == "shop")
            lacks_quota = sent["project"] == "shop" and self._charged() + reserved + wanted * vcpu > QUOTA
            # A request that has long waited for quota reserves the quota that becomes free.
            long_waiting = [it for it in self._tickets.values() if it.error == "over_quota" and it.wait_seconds > 60]
            lacks_quota |= sent["project"] == "shop" and any(it is not ticket for it in long_waiting)
            if not lacks_quota and not sent.keys() & {"gang", "group", "cpu_pools"}:
                usable = set(HOSTS_BY_FLAVOR[sent["flavor"]["name"]]).difference(
                    self._disabled, *(it.held for it in others)
                )
                for hosts in ("ab", "gm"):
                    assert sum((VCPU - used[at]) // vcpu for at in usable & set(hosts)) < wanted, ticket
            assert ticket.message, ticket

    def _used(self):
        return sum((Counter({at: vcpu}) for each in self._running.values() for at, vcpu in each.claims), Counter())

    def _charged(self):
        charged = (each for each in self._running.values() if each.sent["project"] == "shop")
        return sum(max(vcpu for _, vcpu in each.claims) for each in charged)


def _unreleased_victims(ticket):
    return [victim for victim in ticket.victims if not victim.released]


def _is_plain(instance):
    return "cpu_pools" not in instance.sent
