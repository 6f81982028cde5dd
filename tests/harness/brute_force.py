"""Checks the rules of docs/topology.md by exhaustive search over plain sets. It shares no code with the scheduler."""

import math
from collections import Counter
from fnmatch import fnmatchcase
from itertools import chain, combinations, product


def members(mask):
    return frozenset(number for number in range(mask.bit_length()) if mask >> number & 1)


def subsets(items):
    items = sorted(items)
    return (frozenset(some) for size in range(1, len(items) + 1) for some in combinations(items, size))


def can_serve(cpus, demands):
    """Check Hall's condition over every subset of the shared CPU demands."""
    return all(
        sum(demands[index][1] for index in some) <= len(cpus & set().union(*(demands[index][0] for index in some)))
        for some in subsets(range(len(demands)))
    )


class Host:
    """A host from an inventory. `held` has the request and the assignment of each instance on it."""

    def __init__(self, listed):
        self.numa, self.held = listed["numa"], {}
        self.ratio = listed["resources"]["VCPU"]["allocation_ratio"]
        self.nodes = [frozenset(chain(*node["cores"])) for node in self.numa]
        self.cores = [frozenset(core) for node in self.numa for core in node["cores"]]
        self.reserved = frozenset(listed["reserved_cpus"])
        self.usable = frozenset().union(*self.nodes) - self.reserved
        self.devices = {
            each["id"]: (each["model"], at) for at, node in enumerate(self.numa) for each in node["devices"]
        }

    def fits(self, request):
        pools = [pool for pool in request["cpu_pools"] if pool["type"] != "system"]
        options = [list(self._options(pool)) for pool in pools]
        return any(
            self.allows(request, dict(zip((pool["name"] for pool in pools), sets, strict=True)), devices)
            for devices in product(*(combinations(self.devices, each["count"]) for each in request["devices"]))
            for sets in product(*options)
        )

    def accepts(self, request, assignment):
        """Return whether the scheduler's assignment is a valid one."""
        sets = {
            pool.name: members(pool.allowed_cpus or pool.cpus) for pool in assignment.pools if pool.type != "system"
        }
        ids = iter(share.id for share in assignment.devices)
        devices = [[next(ids) for _ in range(each["count"])] for each in request["devices"]]
        memory = self._memory_free()
        return (
            all(self._suits(pool, sets[pool["name"]]) for pool in request["cpu_pools"] if pool["type"] != "system")
            and all(kilobytes <= memory[key] for key, kilobytes in assignment.memory)
            and self.allows(request, sets, devices)
        )

    def allows(self, request, sets, devices):
        """Return whether the layout is valid.

        `sets` has each exclusive pool's CPUs, and the CPUs that each shared pool may run on.
        """
        pinned, demands, plain, system = [], [], 0, 0
        earlier = [
            (r, {g.name: members(g.allowed_cpus or g.cpus) for g in a.pools} if a else {})
            for r, a in self.held.values()
        ]
        for each_request, pool_sets in (*earlier, (request, sets)):
            pools = each_request["cpu_pools"]
            pinned += [cpu for pool in pools if pool["type"] == "exclusive" for cpu in pool_sets[pool["name"]]]
            demands += [(pool_sets[pool["name"]], pool["cpus"]) for pool in pools if pool["type"] == "shared"]
            system += sum(pool["cpus"] for pool in pools if pool["type"] == "system")
            plain += each_request["resources"]["VCPU"] - sum(pool["cpus"] for pool in pools)
        if len(set(pinned)) < len(pinned) or system > len(self.reserved) * self.ratio:
            return False
        return (
            self._devices_fit(request, sets, devices)
            and self._memory_fits(request, sets, devices)
            and can_serve(self.usable - set(pinned), [*demands, (self.usable, math.ceil(plain / self.ratio))])
        )

    def _options(self, pool):
        if pool["type"] == "exclusive":
            taken = {cpu for _, assignment in self.held.values() if assignment for cpu in members(assignment.pinned)}
            return (cpus for cpus in subsets(self.usable - taken) if self._suits(pool, cpus, bursting=False))
        eligible = self._eligible(pool)
        if pool.get("same_cache") == "required":
            return (cache & eligible for at in range(len(self.nodes)) for cache in self._caches(at))
        useful = [at for at, cpus in enumerate(self.nodes) if cpus & eligible & self._unpinned()]
        return (eligible & frozenset().union(*(self.nodes[at] for at in some)) for some in subsets(useful))

    def _unpinned(self):
        return self.usable.difference(*(members(each.pinned) for _, each in self.held.values() if each))

    def _caches(self, at):
        return [frozenset(cache) for cache in self.numa[at]["cache_clusters"]] or [self.nodes[at]]

    def _eligible(self, pool):
        kind, mhz = pool.get("core_type", {}).get("required"), pool.get("min_mhz", {}).get("required", 0)
        kinds = (each for node in self.numa for each in node["cpu_kinds"])
        return frozenset(chain(*(k["cpus"] for k in kinds if kind in (None, k["type"]) and k["mhz"] >= mhz)))

    def _suits(self, pool, cpus, bursting=True):
        eligible, whole = self._eligible(pool), pool.get("siblings") == "required"
        parts = {at: cpus & own for at, own in enumerate(self.nodes) if cpus & own}
        one_cache = pool.get("same_cache") == "required"
        if not cpus <= eligible or (
            one_cache and not all(any(p <= c for c in self._caches(at)) for at, p in parts.items())
        ):
            return False
        if pool["type"] == "shared":
            return not one_cache or len(parts) == 1
        rounded = whole or (bursting and pool.get("siblings"))
        most = math.inf if rounded else (bursting and pool.get("burst")) or pool["cpus"]
        if not (cpus <= self.usable and pool["cpus"] <= len(cpus) <= most):
            return False
        if whole and not all(core <= cpus for core in self.cores if core & cpus):
            return False
        if (spread := pool.get("spread", 1)) > 1:
            least, extra = divmod(pool["cpus"], spread)
            sizes = [len(part) for part in parts.values()]
            return len(parts) == spread and min(sizes) >= least and sum(size > least for size in sizes) >= extra
        possible = eligible & self.usable
        if whole:
            possible = frozenset().union(*(core for core in self.cores if core <= possible))
        too_large = all(len(possible & own) < pool["cpus"] for own in self.nodes)
        return len(parts) == 1 or (too_large and not one_cache and (bursting or len(parts) <= pool["cpus"]))

    def _nodes_of(self, cpus):
        return {at for at, own in enumerate(self.nodes) if own & cpus}

    def _devices_fit(self, request, sets, devices):
        used = Counter()
        for _, assignment in self.held.values():
            for share in assignment.devices if assignment else ():
                used[share.id] += share.milli
        chosen = list(chain(*devices))
        near = [pool for pool in request["cpu_pools"] if pool.get("near_devices") == "required"]
        return (
            len(set(chosen)) == len(chosen)
            and all(self.devices[each][1] in self._nodes_of(sets[pool["name"]]) for pool in near for each in chosen)
            and all(
                fnmatchcase(self.devices[each][0], wanted["model"]) and used[each] + wanted["milli"] <= 1000
                for wanted, some in zip(request["devices"], devices, strict=True)
                for each in some
            )
        )

    def _memory_free(self):
        free = Counter()
        for at, node in enumerate(self.numa):
            free[at, 2048] = sum(pages["count"] * 2048 for pages in node["huge_pages"])
            free[at, 0] = node["memory_mb"] * 1024 - free[at, 2048]
        for _, assignment in self.held.values():
            free.subtract(dict(assignment.memory) if assignment else {})
        return free

    def _memory_fits(self, request, sets, devices):
        if not (memory := request.get("memory")):
            return True
        size = 2048 if "huge_pages" in memory else 0
        unit, everywhere = size or 1024, range(len(self.nodes))
        wanted, free = request["resources"]["MEMORY_MB"] * 1024 // unit, self._memory_free()
        nodes_by_pool_type = [
            {at for pool in request["cpu_pools"] if pool["type"] == kind for at in self._nodes_of(sets[pool["name"]])}
            for kind in ("exclusive", "shared")
        ]
        local_nodes = (
            nodes_by_pool_type[0] or nodes_by_pool_type[1] or {self.devices[each][1] for each in chain(*devices)}
        )
        if memory["policy"] == "preferred":
            return not size or sum(free[at, size] for at in everywhere) >= wanted * unit
        if memory["policy"] == "bound":
            return sum(free[at, size] for at in local_nodes) >= wanted * unit
        interleaved_nodes = (
            local_nodes
            if len(local_nodes) > 1
            else [at for at in everywhere if not size or self.numa[at]["huge_pages"]]
        )
        least, extra = divmod(wanted, len(interleaved_nodes) or 1)
        has = [free[at, size] // unit for at in interleaved_nodes]
        return bool(interleaved_nodes) and min(has) >= least and sum(each > least for each in has) >= extra
