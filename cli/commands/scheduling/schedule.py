"""The `schedule`, `explain`, `adopt` and `release` commands. `adopt` records instances that are already running."""

import functools
from argparse import Namespace
from collections.abc import Iterator, Sequence

from shardsched.api.client import Client
from shardsched.api.validation.requests import parse_names
from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.requests import RequestCheck, read_requests
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Screen, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.scheduling.decisions import DecisionTable
from shardsched.cli.views.scheduling.explanation import draw_explanation, exit_status_for_explanation
from shardsched.cli.wiring import open_ledger, open_scheduler
from shardsched.conf.loading import LoadedConfig
from shardsched.db.mirror.refused_actions import nova_mode_error
from shardsched.db.sql.database import chunks
from shardsched.model import limits
from shardsched.model.decision import Placed
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted, unknown_host_error
from shardsched.model.reports.call_results import Released
from shardsched.model.requests.request import Request
from shardsched.model.text.names import check_name

# One RPC call must finish within one deadline and fit in one message.
_INSTANCES_PER_CALL = 5_000
_BYTES_PER_CALL = 4 * 2**20
# `explain --host` tries this request if the user gives no other.
_SMALLEST_REQUEST = Request(("a-new-instance",), {"VCPU": 1}, "explain-host")


def schedule(args: Namespace) -> int:
    return _place_requests(args, load_standalone_configuration(args, "schedule"), _reject_gang, already_running=False)


def explain(args: Namespace) -> int:
    is_request_given = (args.file, args.instance, args.flavor) != (None, None, None)
    if not is_request_given and args.host is None:
        raise InvalidInput("explain needs a FILE, --instance, --flavor or --host")
    if args.host is not None:
        check_name(args.host, ("--host",))
    loaded = load_configuration(args)
    # In Nova mode, --host alone tries every flavor on that host.
    explains_flavors = args.flavor is not None or (not is_request_given and loaded.settings.nova is not None)
    if not explains_flavors and (args.project or args.zone):
        raise InvalidInput("--project and --zone require --flavor")
    if explains_flavors or args.instance is not None:
        from shardsched.cli.commands.scheduling.nova_explain import explain as explain_in_nova

        return explain_in_nova(args, loaded.settings)
    if args.file is None:
        messages.note("Trying a request for 1 VCPU and nothing else. To try another request, give its FILE.")
    requests = [_SMALLEST_REQUEST] if args.file is None else read_requests(args.file)
    screen, status = Screen(), Exit.DONE
    with Progress("Explaining", len(requests)) as progress, open_scheduler(loaded) as client:
        for index, request in enumerate(requests):
            explanation = client.explain(request) if args.host is None else client.explain_host(request, args.host)
            progress.advance(1)
            with progress.paused():
                if args.format == "json":
                    print_json([explanation])
                else:
                    if index:
                        screen.line()
                    draw_explanation(screen, request, explanation)
            status = max(status, exit_status_for_explanation(explanation))
    return status


def adopt(args: Namespace) -> int:
    loaded = load_standalone_configuration(args, "adopt")

    @functools.cache
    def host_names() -> set[str]:
        with open_scheduler(loaded) as client:
            return {host.name for host in client.hosts()}

    def check(request: Request) -> None:
        if request.host is None:
            raise InvalidInput("the field 'host' is missing; it says where the instances already run")
        if request.lease is not None:
            raise InvalidInput("an instance that is already running cannot have a lease", ("lease",))
        if request.host not in host_names():
            raise unknown_host_error(request.host, host_names(), ("host",))

    return _place_requests(args, loaded, check, already_running=True)


def release(args: Namespace) -> int:
    loaded = load_standalone_configuration(args, "release")
    ids = parse_names(args.ids, "ID", len(args.ids))
    with Progress("Releasing"), open_scheduler(loaded) as client:
        result = _release_in_batches(client, ids)
        if result.unknown:
            instances_by_request = _resolve_request_ids(loaded, result.unknown)
            instances = [name for names in instances_by_request.values() for name in names]
            unknown_names = tuple(name for name in result.unknown if name not in instances_by_request)
            result = Released(result.released + _release_in_batches(client, instances).released, unknown_names)
    if args.format == "json":
        print_json([result])
        return Exit.DONE
    for name in result.unknown:
        messages.note(f"Nothing to release for {quoted(name)}: no placed instance or request has that name.")
    Screen().line(f"Released {plural(len(result.released), 'instance')}.")
    return Exit.DONE


def _resolve_request_ids(loaded: LoadedConfig, ids: Sequence[str]) -> dict[str, list[str]]:
    """Map request ids to instances. This reads the database, so call it only for ids that are not instance names."""
    try:
        with open_ledger(loaded.settings) as ledger:
            return ledger.instances_of(ids)
    except Unreachable as error:
        error.add_note(f"The named instances were released. {plural(len(ids), 'other ID')} could not be looked up.")
        raise


def _release_in_batches(client: Client, names: Sequence[str]) -> Released:
    results = [client.release(batch) for batch in chunks(names, _INSTANCES_PER_CALL)]
    released = tuple(name for result in results for name in result.released)
    return Released(released, tuple(name for result in results for name in result.unknown))


def _reject_gang(request: Request) -> None:
    if request.gang:
        raise InvalidInput("a gang's members wait for each other, so use `shardsched submit`", ("gang",))


def load_standalone_configuration(args: Namespace, action: str) -> LoadedConfig:
    """Load the configuration, and raise InvalidInput if it selects Nova mode, where `action` is not allowed."""
    loaded = load_configuration(args)
    # Do not leave this check to the router, because the call might reach nova-scheduler, which uses the same topic.
    if loaded.settings.nova:
        raise nova_mode_error(action)
    return loaded


def _place_requests(args: Namespace, loaded: LoadedConfig, check: RequestCheck, *, already_running: bool) -> int:
    with Progress.for_file(args.file):
        requests = read_requests(args.file, check, already_running=already_running)
    progress_label, success_label = ("Adopting", "adopted") if already_running else ("Scheduling", "placed")
    screen = Screen()
    table = DecisionTable(screen, success_label)
    statuses: set[Exit] = set()
    answered_count = 0
    with Progress(progress_label, len(requests)) as progress, open_scheduler(loaded) as client:
        try:
            for batch in split_into_batches(requests):
                decisions = client.adopt(batch) if already_running else client.schedule_many(batch)
                answered_count += len(batch)
                for decision in decisions:
                    statuses.add(Exit.DONE if isinstance(decision, Placed) else exit_status_for(decision.error))
                progress.advance(len(batch))
                with progress.paused():
                    if args.format == "json":
                        print_json(decisions)
                    else:
                        table.add(batch, decisions)
        except (SchedulerError, KeyboardInterrupt, OSError) as error:
            if answered_count < len(requests):
                progress_note = f"{answered_count:,} of {plural(len(requests), 'request')} had been answered"
                error.add_note(f"{progress_note}. It is safe to run the file again: placed instances keep their hosts.")
            raise
    if args.format != "json":
        screen.line(table.summarize())
    return messages.combine_exit_statuses(statuses)


def split_into_batches(requests: Sequence[Request]) -> Iterator[list[Request]]:
    batch: list[Request] = []
    instance_count = byte_count = 0
    for request in requests:
        request_bytes = len(request.shape)  # The shape is the request's JSON, without its id and instance names.
        instance_count += len(request.instances)
        byte_count += request_bytes
        is_too_large = instance_count > _INSTANCES_PER_CALL or byte_count > _BYTES_PER_CALL
        if batch and (len(batch) == limits.REQUESTS_PER_CALL or is_too_large):
            yield batch
            batch, instance_count, byte_count = [], len(request.instances), request_bytes
        batch.append(request)
    if batch:
        yield batch
