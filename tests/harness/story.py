"""A seeded story of every operation, with its own record of what it was told and the promises that must hold."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from harness.deployments import host, request, shard
from harness.machines import cpus_in, machine, pool
from harness.queues import PREEMPTING, ROUTES, pass_time
from shardsched.api import ErrorCode, Placed, Refused
from shardsched.db.schema import claims

VCPU, QUOTA = 8, 12
CONFIG = f"""{PREEMPTING}random_seed = 1{ROUTES}[quota:shop]
limits = VCPU:{QUOTA}
"""
HOSTS = {"a": host("a"), "b": host("b"), "g": host("g"), "m": machine("m", cores=2)}
REACH = {"plain": "ab", "gpu": "gm", "spill": "abgm"}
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
    "settle": 3,
    "reschedule": 1,
    "toggle_host": 1,
    "wait": 1,
}


@dataclass
class Running:
    asked: dict
    host: str
    vcpu: int
    is_leased: bool
    target: tuple | None = None

    @property
    def ends(self):
        return [(self.host, self.vcpu), *filter(None, [self.target])]


class Story:
    """`cloud` must have been made with CONFIG. `seen` counts what happened, to show that the story was not idle."""

    def __init__(self, cloud, seed):
        self._cloud, self._client, self._dice = cloud, cloud.client, random.Random(seed)
        self._numbers = itertools.count()
        self._running, self._queued, self._tickets, self._gangs = {}, {}, {}, {}
        self._disabled, self._announced, self._has_waited = set(), [], False
        self.seen = Counter()
        self._client.report({"hosts": list(HOSTS.values()), "aggregates": [shard("gpu", "gm")]})

    def step(self):
        [name] = self._dice.choices(list(WEIGHTS), WEIGHTS.values())
        self._has_waited = False
        getattr(self, f"_{name}")()
        self._read_outcomes()
        for check in (self._check_ledger, self._check_rules, self._check_victims, self._check_none_waits_in_vain):
            check()

    def _new_request(self, **fields):
        dice, number = self._dice, next(self._numbers)
        names = [f"vm-{number}-{each}" for each in range(dice.choice([1, 1, 1, 2]))]
        fields = {"id": f"req-{number}", "project": dice.choice(["shop", "lab"]), **fields}
        fields |= {"priority": dice.choice([0, 0, 1, 5]), "flavor": {"name": dice.choice(list(REACH))}}
        asked = request(*names, vcpu=dice.choice([1, 1, 2, 2, 3, 4, 8]), **fields)
        policy = dice.choice(["affinity", "anti-affinity"])
        for chance, field, value in (
            (0.25, "group", {"name": policy, "policy": policy}),
            (0.2, "lease", 600),
            (0.3, "disruption_budget", {"name": "db", "max_unavailable": 1}),
            (0.25 * (asked["flavor"]["name"] == "gpu"), "cpu_pools", [pool(asked["resources"]["VCPU"])]),
        ):
            asked |= {field: value} if dice.random() < chance else {}
        return asked

    def _any(self, names):
        return self._dice.choice(sorted(names)) if names else None

    def _started(self, asked, placements):
        assert [each.instance for each in placements] == asked["instances"]
        for each in placements:
            assert each.host in set(REACH[asked["flavor"]["name"]]) - self._disabled
            self._running[each.instance] = Running(asked, each.host, asked["resources"]["VCPU"], "lease" in asked)

    def _took(self, operation, decision):
        """Whether it was done. Otherwise the ledger must be as it was."""
        is_done = isinstance(decision, Placed)
        assert is_done or isinstance(decision, Refused) or decision.error is ErrorCode.CONFLICT, decision
        self.seen[operation if is_done else decision.error.value] += 1
        return is_done

    def _schedule(self):
        asked = self._new_request()
        if self._took("schedule", decision := self._client.schedule(asked)):
            self._started(asked, decision.placements)

    def _submit(self, **fields):
        asked = self._new_request(**fields)
        [ticket] = self._client.submit([asked])
        assert ticket.status.is_open, ticket
        self._queued[asked["id"]] = asked

    def _submit_member(self):
        """Two gangs gather at a time, so that they interleave."""
        project = self._dice.choice(["shop", "lab"])
        gang = self._gangs.get(project)
        if not gang or sum(asked.get("gang") == gang for asked in self._queued.values()) in (0, gang["size"]):
            gang = self._gangs[project] = {"name": f"gang-{next(self._numbers)}", "size": self._dice.choice([2, 2, 3])}
        self._submit(gang=gang, project=project)

    def _repeat(self):
        if name := self._any(self._queued):
            assert [each.id for each in self._client.submit([self._queued[name] | {"id": "copy"}])] == [name]

    def _cancel(self):
        for name in self._dice.sample(sorted(self._queued), (len(self._queued) + 3) // 4):
            assert [each.status for each in self._client.cancel([name])] == ["cancelled"]
            del self._queued[name]
            self.seen["cancel"] += 1

    def _release(self, among=None):
        if name := self._any(self._running if among is None else among):
            assert self._client.release([name]).released == (name,)
            del self._running[name]

    def _release_victim(self):
        self._release({each.instance for ticket in self._tickets.values() for each in _staying(ticket)})

    def _resize(self):
        vcpu, name = self._dice.randint(1, 6), self._any([n for n, each in self._running.items() if _is_plain(each)])
        if name and self._took("resize", self._client.resize(name, {"VCPU": vcpu})):
            self._running[name].vcpu = vcpu

    def _move(self):
        if name := self._any([name for name, each in self._running.items() if not each.target]):
            instance = self._running[name]
            vcpu = self._dice.choice([instance.vcpu, 1, 3]) if _is_plain(instance) else instance.vcpu
            decision = self._client.move(name, resources={"VCPU": vcpu} if vcpu != instance.vcpu else None, lease=600)
            if self._took("move", decision):
                instance.target = decision.placements[0].host, vcpu

    def _settle(self):
        if name := self._any([name for name, each in self._running.items() if each.target or each.is_leased]):
            instance = self._running[name]
            ending = self._dice.choice(["confirm", "revert"]) if instance.target else "confirm"
            assert self._took(ending, *getattr(self._client, ending)([name]))
            instance.host, instance.vcpu = instance.ends[-1 if ending == "confirm" else 0]
            instance.target, instance.is_leased = None, False

    def _reschedule(self):
        if (name := self._any(self._running)) and self._took("reschedule", decision := self._client.reschedule(name)):
            self._running[name].host = decision.placements[0].host

    def _toggle_host(self):
        name = self._any(self._disabled or HOSTS)
        self._disabled ^= {name}
        self._client.report({"hosts": [HOSTS[name] | {"enabled": name not in self._disabled}]})

    def _wait(self):
        """Long enough for every lease to lapse, and perhaps for holds to expire and gangs to time out."""
        self._cloud.run_sql(claims.update().where(claims.c.expires_at.is_not(None)).values(expires_at=1))
        self.seen["lapse"] += self._cloud.ledger.expire(record_history=False)
        self._running = {name: each for name, each in self._running.items() if not each.is_leased}
        for each in self._running.values():
            each.target = None
        pass_time(self._cloud, self._dice.choice([70, 70, 400]))
        self._has_waited = True

    def _read_outcomes(self):
        """Nothing that was accepted is lost, and a gang's members are placed in one step."""
        before, self._tickets = self._tickets, {}
        placed = Counter()
        for ticket in self._client.outcome(list(self._queued)):
            asked = self._queued[ticket.id]
            if ticket.status.is_open:
                self._tickets[ticket.id] = ticket
                self.seen["victim" if ticket.victims else "held" if ticket.held else "open"] += 1
            elif self._queued.pop(ticket.id) and ticket.status == "placed":
                self._started(asked, ticket.placements)
                placed[ticket.gang] += 1
                self.seen["preemptor" if ticket.victims else "gang" if ticket.gang else "submit"] += 1
            else:
                assert (ticket.status, before[ticket.id].status, self._has_waited) == ("timed_out", "gathering", True)
                self.seen["timed_out"] += 1
        assert [gang for gang, count in placed.items() if gang and count != gang.size] == []
        assert [ticket.id for ticket in self._client.pending()] == list(self._queued)
        self._announced = [
            (ticket, new)
            for name, ticket in self._tickets.items()
            if ticket.held and (new := set(_staying(ticket)) - set(before[name].victims if name in before else ()))
        ]

    def _check_ledger(self):
        rows = list(self._client.allocations())
        told = [(name, *end) for name, each in self._running.items() for end in each.ends]
        assert sorted((row.instance, row.host, row.resources["VCPU"]) for row in rows) == sorted(told)
        pinned = [cpu for row in rows for cpus in row.cpusets.values() for cpu in cpus_in(cpus)]
        assert len(pinned) == len(set(pinned))
        assert [each for each in self._cloud.findings() if each.level == "fault"] == []

    def _check_rules(self):
        assert max(self._used().values(), default=0) <= VCPU
        assert self._charged() <= QUOTA
        groups = {}
        for each in self._running.values():
            if group := each.asked.get("group"):
                groups.setdefault((each.asked["project"], group["policy"]), []).append([at for at, _ in each.ends])
        for (_, policy), members in groups.items():
            hosts = list(itertools.chain(*members))
            if policy == "anti-affinity":
                assert len(set(hosts)) == len(hosts)
            elif members[1:]:
                assert len(set(hosts)) == 1

    def _check_victims(self):
        for ticket, new in self._announced:
            fellows = [each for each in self._tickets.values() if ticket.gang and each.gang == ticket.gang]
            names = {victim.instance for victim in ticket.victims}
            for victim in new:
                asked = self._running[victim.instance].asked
                assert asked["priority"] < max(each.priority for each in (ticket, *fellows))
                if gang := asked.get("gang"):
                    assert {name for name, each in self._running.items() if each.asked.get("gang") == gang} <= names
            leaving = [self._running[victim.instance].asked for victim in new]
            assert max(Counter(it["project"] for it in leaving if "disruption_budget" in it).values(), default=0) <= 1

    def _check_none_waits_in_vain(self):
        """A request with no rules of its own waits only if there is no room that it may use."""
        used = self._used()
        for name, ticket in self._tickets.items():
            asked = self._queued[name]
            others = [each for each in self._tickets.values() if each is not ticket and each.held]
            wanted, vcpu = len(asked["instances"]), asked["resources"]["VCPU"]
            pledged = sum(it.resources["VCPU"] * len(it.instances) for it in others if it.project == "shop")
            is_poor = asked["project"] == "shop" and self._charged() + pledged + wanted * vcpu > QUOTA
            # A long waiter that is short of quota keeps what comes free.
            elders = [it for it in self._tickets.values() if it.error == "over_quota" and it.wait_seconds > 60]
            is_poor |= asked["project"] == "shop" and any(it is not ticket for it in elders)
            if not is_poor and not asked.keys() & {"gang", "group", "cpu_pools"}:
                usable = set(REACH[asked["flavor"]["name"]]).difference(self._disabled, *(it.held for it in others))
                for hosts in ("ab", "gm"):
                    assert sum((VCPU - used[at]) // vcpu for at in usable & set(hosts)) < wanted, ticket
            assert ticket.message, ticket

    def _used(self):
        return sum((Counter({at: vcpu}) for each in self._running.values() for at, vcpu in each.ends), Counter())

    def _charged(self):
        charged = (each for each in self._running.values() if each.asked["project"] == "shop")
        return sum(max(vcpu for _, vcpu in each.ends) for each in charged)


def _staying(ticket):
    return [victim for victim in ticket.victims if not victim.released]


def _is_plain(instance):
    return "cpu_pools" not in instance.asked
