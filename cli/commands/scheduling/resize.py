"""The commands that act on placed instances: `resize`, `move`, `reschedule`, `confirm` and `revert`."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from shardsched.api.client import Client
from shardsched.api.validation.requests import parse_names
from shardsched.api.validation.resize import parse_change_request, parse_id
from shardsched.cli.configuration import load_configuration
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.scheduling.decisions import DecisionTable
from shardsched.cli.views.scheduling.history import SUCCESS_LABELS
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.conf.loading import LoadedConfig
from shardsched.model.decision import Decision, Placed
from shardsched.model.errors import ErrorCode, InvalidInput, quoted
from shardsched.model.requests.request import Request
from shardsched.model.requests.resize import ChangeKind, ConfirmOrRevert

_RESOURCE_AMOUNT = re.compile(r"\s*(.+?)\s*=\s*([0-9]{1,18})\s*")

# Takes a client and instance names, and returns a decision for each name.
_ClientCall = Callable[[Client, Sequence[str]], Sequence[Decision]]


def resize(args: Namespace) -> int:
    if not (args.set or args.flavor):
        raise InvalidInput("give the new size, as in --set VCPU=8")
    return _resize_or_move(args, "resize", **_parse_new_size(args))


def move(args: Namespace) -> int:
    return _resize_or_move(args, "move", host=args.host, lease=args.lease, **_parse_new_size(args))


def reschedule(args: Namespace) -> int:
    return _resize_or_move(args, "reschedule")


def confirm(args: Namespace) -> int:
    return _confirm_or_revert(args, "confirm")


def revert(args: Namespace) -> int:
    return _confirm_or_revert(args, "revert")


def _parse_new_size(args: Namespace) -> dict[str, Any]:
    resources: dict[str, int] = {}
    for item in (item for option_value in args.set for item in option_value.split(",")):
        if not (match := _RESOURCE_AMOUNT.fullmatch(item)):
            raise InvalidInput(f"--set takes CLASS=AMOUNT with a whole number, such as VCPU=8, got {quoted(item)}")
        if match[1] in resources:
            raise InvalidInput(f"--set names {quoted(match[1])} twice; keep one")
        resources[match[1]] = int(match[2])
    specs: dict[str, str] = {}
    for item in args.spec:
        key, equals, value = item.partition("=")
        if not (key and equals and args.flavor):
            raise InvalidInput(f"--spec takes KEY=VALUE and requires --flavor, got {quoted(item)}")
        if specs.setdefault(key, value) != value:
            raise InvalidInput(f"--spec names {quoted(key)} twice; keep one")
    return {"resources": resources, "flavor": {"name": args.flavor, "extra_specs": specs} if args.flavor else None}


def _resize_or_move(args: Namespace, kind: ChangeKind, **arguments: Any) -> int:
    change_request = parse_change_request(kind, {"instance": args.name, "id": args.id, **arguments})

    def call(client: Client, names: Sequence[str]) -> Sequence[Decision]:
        if len(names) > 1:
            raise InvalidInput(f"the request {quoted(args.name)} has {len(names)} instances; name one of them")
        return [getattr(client, kind)(names[0], id=change_request.id, **arguments)]

    return _call_and_print(args, [change_request.instance], kind, call)


def _confirm_or_revert(args: Namespace, action: ConfirmOrRevert) -> int:
    names = parse_names(args.names, "ID", len(args.names))
    operation_id = parse_id(args.id, action)
    return _call_and_print(args, names, action, lambda client, ids: getattr(client, action)(ids, id=operation_id))


def _call_and_print(args: Namespace, names: Sequence[str], action: str, call: _ClientCall) -> int:
    """Make the call for `names`. If a name proves to be a request id, repeat the call for that request's instances."""
    loaded = load_configuration(args)
    with Progress("Waiting for the scheduler"), open_scheduler(loaded) as client:
        decisions_by_name = dict(zip(names, call(client, names), strict=True))
        for request_id, instances in _resolve_request_ids(loaded, decisions_by_name).items():
            del decisions_by_name[request_id]
            decisions_by_name |= zip(instances, call(client, instances), strict=True)
    decisions = list(decisions_by_name.values())
    failures = [decision for decision in decisions if not isinstance(decision, Placed)]
    if args.format == "json":
        print_json(decisions)
    elif failures and failures[0].error is ErrorCode.INVALID_REQUEST:
        raise InvalidInput(failures[0].message)
    else:
        requests = [Request((name,), {}) for name in decisions_by_name]
        DecisionTable(Screen(), SUCCESS_LABELS[action]).add(requests, decisions)
    return max((exit_status_for(failure.error) for failure in failures), default=Exit.DONE)


def _resolve_request_ids(loaded: LoadedConfig, decisions: dict[str, Decision]) -> dict[str, list[str]]:
    """Find the rejected names that are request ids rather than instance names, and map each to its instances."""
    # The scheduler answers `conflict` for a name that is not a placed instance.
    rejected_names = [
        name for name, decision in decisions.items() if getattr(decision, "error", None) is ErrorCode.CONFLICT
    ]
    if not rejected_names:
        return {}
    # The database is read only after a rejection, so that a user who passes instance names needs only the broker.
    with open_ledger(loaded.settings) as ledger:
        instances_by_request = ledger.instances_of(rejected_names)
    return {name: instances for name, instances in instances_by_request.items() if instances != [name]}
