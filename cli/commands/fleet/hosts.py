"""The `host` commands: `list`, `cpusets`, `enable`, `disable` and `remove`."""

from argparse import Namespace

from shardsched.api.validation.requests import parse_names
from shardsched.cli.configuration import load_configuration
from shardsched.cli.host_selection import select_hosts
from shardsched.cli.views import messages
from shardsched.cli.views.fleet import draw_cpusets, draw_hosts
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, plural, print_json, print_result
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger, open_ledger_for_update
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.reports.call_results import all_rows
from shardsched.router.cpusets import read_cpusets


def list_hosts(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with Progress("Reading hosts"), open_ledger(settings) as ledger:
        if args.shard is not None and args.shard not in (shard_names := ledger.shard_names()):
            hint = suggestion(args.shard, shard_names) or f"; the shards are {', '.join(sorted(shard_names))}"
            raise InvalidInput(f"no shard is named {quoted(args.shard)}{hint}")
        hosts = [host for host in all_rows(ledger.hosts) if args.shard in (None, host.shard)]
        if (selected_names := select_hosts(args, ledger, settings)) is not None:
            hosts = [host for host in hosts if host.name in selected_names]
    if args.format == "json":
        print_json(hosts)
    elif hosts:
        draw_hosts(Screen(), hosts)
    elif selected_names is not None or args.shard:
        messages.note("No host matches.")
    else:
        messages.note("No hosts. Add some with `shardsched inventory load FILE`.")
    return Exit.DONE


def cpusets(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with open_ledger(settings) as ledger:
        host_cpus = read_cpusets(args.name, ledger, settings.rules)
    if args.format == "json":
        print_json([host_cpus])
    else:
        draw_cpusets(Screen(), host_cpus)
    return Exit.DONE


def enable(args: Namespace) -> int:
    return _set_enabled(args, enabled=True)


def disable(args: Namespace) -> int:
    return _set_enabled(args, enabled=False)


def remove(args: Namespace) -> int:
    names = parse_names(args.names, "NAME", limits.HOSTS)
    with open_ledger_for_update(load_configuration(args).settings) as ledger:
        result = ledger.remove(names)
    for name in result.unknown:
        messages.warn(f"no host is named {quoted(name)}")
    print_result(args.format, result, f"Removed {plural(len(result.hosts), 'host')}.")
    return Exit.DONE


def _set_enabled(args: Namespace, *, enabled: bool) -> int:
    names = parse_names(args.names, "NAME", limits.HOSTS)
    with open_ledger_for_update(load_configuration(args).settings) as ledger:
        ledger.set_enabled(names, enabled)
    if args.format == "json":
        print_json({"name": name, "enabled": enabled} for name in names)
    else:
        Screen().line(f"{'Enabled' if enabled else 'Disabled'} {plural(len(names), 'host')}.")
    return Exit.DONE
