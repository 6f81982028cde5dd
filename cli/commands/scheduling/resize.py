"""`resize`, `move`, `reschedule`, `confirm` and `revert`."""

import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from shardsched.api.client import Client
from shardsched.api.validation.requests import parse_names
from shardsched.api.validation.resize import parse_change_request, parse_id
from shardsched.cli.configuration import load_configuration
from shardsched.cli.views.decisions import DecisionTable
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.conf.loading import Loaded
from shardsched.model.decision import Decision, Placed
from shardsched.model.errors import ErrorCode, InvalidInput, quoted
from shardsched.model.request import Request
from shardsched.model.resize import ChangeKind, ConfirmOrRevert

_SETTING = re.compile(r"\s*(.+?)\s*=\s*([0-9]{1,18})\s*")

_Ask = Callable[[Client, Sequence[str]], Sequence[Decision]]


def resize(args: Namespace) -> int:
    if not (args.set or args.flavor):
        raise InvalidInput("give the new size, as in --set VCPU=8")
    return _change(args, "resize", "resized", **_size(args))


def move(args: Namespace) -> int:
    return _change(args, "move", "moving", host=args.host, lease=args.lease, **_size(args))


def reschedule(args: Namespace) -> int:
    return _change(args, "reschedule", "rescheduled")


def confirm(args: Namespace) -> int:
    return _settle(args, "confirm", "confirmed")


def revert(args: Namespace) -> int:
    return _settle(args, "revert", "reverted")


def _size(args: Namespace) -> dict[str, Any]:
    resources: dict[str, int] = {}
    for item in (item for listed in args.set for item in listed.split(",")):
        if not (setting := _SETTING.fullmatch(item)):
            raise InvalidInput(f"--set takes CLASS=AMOUNT with a whole amount, such as VCPU=8, got {quoted(item)}")
        if setting[1] in resources:
            raise InvalidInput(f"--set names {quoted(setting[1])} twice; keep one")
        resources[setting[1]] = int(setting[2])
    specs = {}
    for item in args.spec:
        key, equals, value = item.partition("=")
        if not (key and equals and args.flavor):
            raise InvalidInput(f"--spec takes KEY=VALUE and goes with --flavor, got {quoted(item)}")
        specs[key] = value
    return {"resources": resources, "flavor": {"name": args.flavor, "extra_specs": specs} if args.flavor else None}


def _change(args: Namespace, kind: ChangeKind, done: str, **arguments: Any) -> int:
    order = parse_change_request(kind, {"instance": args.name, "id": args.id, **arguments})

    def ask(client: Client, names: Sequence[str]) -> Sequence[Decision]:
        if names[1:]:
            raise InvalidInput(f"the request {quoted(args.name)} has {len(names)} instances; name one of them")
        return [getattr(client, kind)(names[0], id=order.id, **arguments)]

    return _run(args, [order.instance], ask, done)


def _settle(args: Namespace, ending: ConfirmOrRevert, done: str) -> int:
    names, operation = parse_names(args.names, "ID", len(args.names)), parse_id(args.id, ending)
    return _run(args, names, lambda client, some: getattr(client, ending)(some, id=operation), done)


def _run(args: Namespace, names: Sequence[str], ask: _Ask, done: str) -> int:
    loaded = load_configuration(args)
    with Progress("Asking"), open_scheduler(loaded) as client:
        answers = dict(zip(names, ask(client, names), strict=True))
        for request_id, instances in _requests_among(loaded, answers).items():
            del answers[request_id]
            answers |= zip(instances, ask(client, instances), strict=True)
    decisions = list(answers.values())
    failures = [each for each in decisions if not isinstance(each, Placed)]
    if args.format == "json":
        print_json(decisions)
    elif failures and failures[0].error is ErrorCode.INVALID_REQUEST:
        raise InvalidInput(failures[0].message)
    else:
        DecisionTable(Screen(), done).add([Request((name,), {}) for name in answers], decisions)
    return max((exit_status_for(failure.error) for failure in failures), default=Exit.DONE)


def _requests_among(loaded: Loaded, answers: dict[str, Decision]) -> dict[str, list[str]]:
    """Only the database knows requests by id. It is asked last, so that instances' names need only the broker."""
    unknown = [name for name, answer in answers.items() if getattr(answer, "error", None) is ErrorCode.CONFLICT]
    if not unknown:
        return {}
    with open_ledger(loaded.settings) as ledger:
        return {name: instances for name, instances in ledger.instances_of(unknown).items() if instances != [name]}
