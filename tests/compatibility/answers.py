"""The questions that both versions are asked about a ledger, and the comparison of their JSON answers."""

import math

from compatibility import ledger_contents as contents
from compatibility.command_line import request

# docs/interface.md lets the wording of messages, and the names of a funnel's steps and an audit's checks, change.
_WORDING_FIELDS = {"message", "route_reason", "warnings", "step", "check"}
# The keys of these fields are data, such as resource classes, so a new key is a different answer.
_MAP_FIELDS = {
    *("attributes", "capacity", "cpu_shares", "cpusets", "extra_specs", "host_selector", "huge_pages", "instances"),
    *("labels", "layers", "metadata", "resources", "size", "used"),
}
_HISTORY_IDS = (
    *("plain", "name ü 😀", "described", "fallback", "req-web-1", "pulling", "pinned", "too-large", "over-quota"),
    *("released", "resized", "moving", "moved", "reverted", "rescheduled", "move-expired", "lease-expired", "bound"),
    *("submitted", "victim-1", "preemptor", "timed-out", "cancelled", "failed", "req-nova-placed"),
)
_EXPLAINED_REQUESTS = [
    request("probe"),
    request("probe", vcpu=3, host="bounded ü 😀"),
    request("probe", zone="east", profile="pack"),
    # a1 is pulling this image, so its score changes with the clock.
    request("probe", zone="east", image={"name": "shop/api:2"}, exclude=["a1"]),
    request("probe", zone="east", flavor={"extra_specs": {"capabilities:hypervisor_type": "QEMU"}}),
    request("probe", project="shop", zone="east", group={"name": "near", "policy": "soft-affinity"}),
    request("probe", project="shop", zone="east", labels={"app": "api"}, spread=[contents.SPREAD]),
    request("probe", flavor={"name": "numa.small"}),
]


def find_differences(old, new, path="answer", *, is_map=False):
    """Describe each place where `new` differs from `old`. An object may gain fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        differences = [f"{path}.{key} is new" for key in new.keys() - old.keys()] if is_map else []
        for key, value in old.items():
            if key not in new:
                differences.append(f"{path}.{key} is missing")
            elif is_map or key not in _WORDING_FIELDS:
                differences += find_differences(
                    value, new[key], f"{path}.{key}", is_map=not is_map and key in _MAP_FIELDS
                )
            elif value and not new[key]:
                differences.append(f"{path}.{key} is empty")
        return differences
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [difference for index, pair in pairs for difference in find_differences(*pair, f"{path}[{index}]")]
    if isinstance(old, float) and isinstance(new, float):
        is_equal = math.isclose(old, new, rel_tol=1e-13, abs_tol=1e-9)
    else:
        is_equal = old == new
    return [] if is_equal else [f"{path} was {old!r}, and is {new!r}"]


def read_reports(cli):
    """Return the answers of the read-only commands that also work in Nova mode."""
    [audit] = cli("audit")
    # The audit sorts its findings by the names of their checks, which may change.
    audit["findings"].sort(key=lambda finding: (finding["level"], finding["subject"]))
    commands = ("inventory dump", "host list", "allocations", "status")
    return {"audit": audit} | {command: cli(command) for command in commands}


def read_everything(cli):
    """Return the answers of all read-only commands."""
    ticket_ids = [ticket["id"] for ticket in contents.TICKETS]
    return read_reports(cli) | {
        "daemon-set list": cli("daemon-set list"),
        "host cpusets": [cli("host cpusets", f"numa-{number}") for number in (1, 2, 3)],
        "pending": list(map(_stable_ticket, cli("pending"))),
        "outcome": list(map(_stable_ticket, cli("outcome", *ticket_ids, status=1))),
        "why": {name: list(map(_stable_account, cli("why", name))) for name in _HISTORY_IDS},
        "explain": list(map(_stable_explanation, cli("explain", documents=_EXPLAINED_REQUESTS, status=1))),
    }


def repeat_requests(cli):
    """Repeat every placed request, with its own id and with a new one, and every resize and move."""

    def with_both_ids(requests):
        return [*requests, *(request | {"id": f"{request['id']}-again"} for request in requests)]

    # A repeat is a conflict once some of its instances are released, as victim-2 is.
    scheduled = [request for request in contents.SCHEDULED if "victim-2" not in request["instances"]]
    return {
        "schedule": cli("schedule", documents=with_both_ids([*scheduled, contents.RIVAL, contents.BOUND])),
        "adopt": cli("adopt", documents=with_both_ids(contents.ADOPTED)),
        "submit": cli("submit", documents=with_both_ids(contents.PLACED_TICKETS)),
        "changes": [cli(*change, status=1) for change in contents.CHANGES],
    }


def _is_queued(ticket):
    return ticket is not None and ticket["status"] in ("gathering", "waiting")


def _stable_ticket(ticket):
    """Leave out the field that changes with the clock while a ticket is in the queue."""
    return ticket | {"wait_seconds": None} if _is_queued(ticket) else ticket


def _stable_account(account):
    if not _is_queued(account["ticket"]):
        return account
    return account | {"ticket": _stable_ticket(account["ticket"]), "answered_at": None, "seconds": None}


def _stable_explanation(explanation):
    """Keep the route, the shard and the best scores. Ties break at random, and a funnel's steps may be regrouped."""
    return {key: explanation[key] for key in ("route", "shards", "shard", "profile", "fits", "tied")} | {
        "scores": sorted([candidate["host"], candidate["score"]] for candidate in explanation["best"]),
        "hosts_left": explanation["funnel"][-1]["left"],
    }
