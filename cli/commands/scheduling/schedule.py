"""`schedule`, `adopt` and `release`."""

import functools
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence

from shardsched.api.client import Client
from shardsched.api.validation.requests import parse_names
from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.requests import read_requests
from shardsched.cli.views import messages
from shardsched.cli.views.decisions import DecisionTable
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Screen, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.conf.loading import Loaded
from shardsched.db.ledger import refusal_in_nova_mode
from shardsched.model import limits
from shardsched.model.decision import Decision, Placed
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted, unknown_host
from shardsched.model.listings import Released
from shardsched.model.request import Request

# A call must be decided within one deadline, and fit in one message.
_INSTANCES_PER_CALL = 5_000
_BYTES_PER_CALL = 4 * 2**20

_Method = Callable[[Client, Sequence[Request]], Sequence[Decision]]


def schedule(args: Namespace) -> int:
    return _decide(
        args, outside_nova_mode(args, "schedule"), Client.schedule_many, "Scheduling", "placed", _refuse_gang
    )


def adopt(args: Namespace) -> int:
    loaded = outside_nova_mode(args, "adopt")

    @functools.cache
    def known_hosts() -> set[str]:
        with open_scheduler(loaded) as client:
            return {host.name for host in client.hosts()}

    return _decide(args, loaded, Client.adopt, "Adopting", "adopted", lambda it: _require_host(it, known_hosts))


def release(args: Namespace) -> int:
    loaded = outside_nova_mode(args, "release")
    ids = parse_names(args.ids, "ID", len(args.ids))
    with Progress("Releasing"), open_scheduler(loaded) as client:
        result = _release(client, ids)
        if result.unknown:
            members = _instances_of_requests(loaded, result.unknown)
            more = _release(client, list(itertools.chain.from_iterable(members.values())))
            result = Released(
                result.released + more.released, tuple(each for each in result.unknown if each not in members)
            )
    if args.format == "json":
        print_json([result])
        return Exit.DONE
    for name in result.unknown:
        messages.note(f"Nothing to release for {quoted(name)}: no placed instance or request has that name.")
    Screen().line(f"Released {plural(len(result.released), 'instance')}.")
    return Exit.DONE


def _instances_of_requests(loaded: Loaded, ids: Sequence[str]) -> dict[str, list[str]]:
    """Only the database knows requests by id. It is asked last, so that instances' names need only the broker."""
    try:
        with open_ledger(loaded.settings) as ledger:
            return ledger.instances_of(ids)
    except Unreachable as failure:
        failure.add_note(f"Instances' names were released. {plural(len(ids), 'other ID')} may be requests' ids.")
        raise


def _release(client: Client, names: Sequence[str]) -> Released:
    starts = range(0, len(names), _INSTANCES_PER_CALL)
    parts = [client.release(names[start : start + _INSTANCES_PER_CALL]) for start in starts]
    return Released(
        tuple(name for part in parts for name in part.released), tuple(name for part in parts for name in part.unknown)
    )


def _refuse_gang(request: Request) -> None:
    if request.gang:
        raise InvalidInput("a gang's members wait for each other, so use `shardsched submit`", ("gang",))


def _require_host(request: Request, known: Callable[[], set[str]]) -> None:
    if request.host is None:
        raise InvalidInput("the field 'host' is missing; it says where the instances already run")
    if request.lease is not None:
        raise InvalidInput("an instance that is already running takes no lease", ("lease",))
    if request.host not in known():
        raise unknown_host(request.host, known(), ("host",))


def outside_nova_mode(args: Namespace, action: str) -> Loaded:
    """A router would refuse too, but nova-scheduler may be the one that answers on the topic."""
    loaded = load_configuration(args)
    if loaded.settings.nova:
        raise refusal_in_nova_mode(action)
    return loaded


def _decide(
    args: Namespace, loaded: Loaded, method: _Method, doing: str, done: str, check: Callable[[Request], None] | None
) -> int:
    with Progress.reading(args.file):
        requests = read_requests(args.file, check, adopting=method is Client.adopt)
    screen = Screen()
    table = DecisionTable(screen, done)
    statuses: set[Exit] = set()
    answered = 0
    with Progress(doing, len(requests)) as progress, open_scheduler(loaded) as client:
        try:
            for call in in_calls(requests):
                decisions = method(client, call)
                answered += len(call)
                statuses.update(map(_status, decisions))
                progress.advance(len(call))
                with progress.paused():
                    if args.format == "json":
                        print_json(decisions)
                    else:
                        table.add(call, decisions)
        except (SchedulerError, KeyboardInterrupt, OSError) as stop:
            if answered < len(requests):
                stop.add_note(
                    f"{answered:,} of {plural(len(requests), 'request')} had been answered. "
                    "It is safe to run the file again: what was placed keeps its hosts."
                )
            raise
    if args.format != "json":
        screen.line(table.summary())
    return messages.combine_exit_statuses(statuses)


def in_calls(requests: Sequence[Request]) -> Iterator[list[Request]]:
    call: list[Request] = []
    instances = size = 0
    for request in requests:
        own_instances, own_size = len(request.instances), len(request.shape)
        instances, size = instances + own_instances, size + own_size
        if call and (
            len(call) == limits.REQUESTS_PER_CALL or instances > _INSTANCES_PER_CALL or size > _BYTES_PER_CALL
        ):
            yield call
            call, instances, size = [], own_instances, own_size
        call.append(request)
    if call:
        yield call


def _status(decision: Decision) -> Exit:
    return Exit.DONE if isinstance(decision, Placed) else exit_status_for(decision.error)
