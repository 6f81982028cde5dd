"""Defines the commands, their arguments and their help. Import no large library here, so that `--help` is fast."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from shardsched.cli.parser.base import REQUEST_FILE_HELP, CommandGroup, Parser, add_config_options
from shardsched.cli.parser.history import add_history_commands
from shardsched.cli.parser.moves import add_move_commands
from shardsched.cli.parser.planning import add_planning_commands
from shardsched.cli.parser.values import parse_positive_int

_DESCRIPTION = """\
Chooses hosts for instances. A router sends each request to a shard, a worker of that
shard chooses the hosts, and every claim is checked and committed in one shared database."""

_MAIN_EPILOG = """\
get started (with no configuration, everything runs in this process, on SQLite):
  shardsched demo
  printf 'name,VCPU,MEMORY_MB\\nhost-1,16,65536\\n' | shardsched inventory load -
  echo '{"instances": ["web-1"], "resources": {"VCPU": 2}}' | shardsched schedule -
  shardsched allocations
  shardsched release web-1

as a service (set transport_url and [database] connection in a configuration file):
  shardsched --config-file shardsched.conf config check
  shardsched --config-file shardsched.conf db sync
  shardsched --config-file shardsched.conf serve

exit status:
  0  success
  1  a request was refused or had a conflict, or the audit found a fault
  2  invalid input or configuration; nothing was changed
  3  a service is unreachable

Run `shardsched COMMAND --help` for help on a command."""

_INVENTORY_EPILOG = """\
YAML (JSON has the same structure):
  hosts:
    - name: ssd-01
      resources:
        VCPU: {total: 64, reserved: 4, allocation_ratio: 4.0}
        MEMORY_MB: 262144
      traits: [HW_CPU_X86_AVX2]
      labels: {rack: r1}
  aggregates:
    - {name: fast, hosts: [ssd-01], metadata: {shard: ssd, availability_zone: az1}}

CSV:
  name,VCPU,MEMORY_MB,shard,aggregates,traits,label:rack
  ssd-01,64,262144,ssd,az1;fast,HW_CPU_X86_AVX2,r1

The hosts and aggregates in the file are added or replaced in one transaction.
A CSV row sets which aggregates its host is in; other hosts stay in their aggregates.
Loading changes no allocation."""

_SCHEDULE_EPILOG = """\
example request (only `instances` and `resources` are required; resources are per instance):
  {"instances": ["web-1", "web-2"], "resources": {"VCPU": 2, "MEMORY_MB": 4096},
   "flavor": {"name": "ssd.small"}, "project": "shop", "zone": "az1",
   "traits": {"required": ["HW_CPU_X86_AVX2"], "forbidden": []},
   "group": {"name": "web", "policy": "anti-affinity"}}"""

_SUBMIT_EPILOG = """\
requests have the same format as for `schedule`. Requests with a higher `priority` are placed
first, and the members of a gang are placed together or not at all:
  {"instances": ["job-7-a"], "resources": {"VCPU": 8}, "priority": 10,
   "gang": {"name": "job-7", "size": 3}}"""

_ADOPT_EPILOG = """\
each request must name the host that its instances run on:
  {"instances": ["web-1"], "resources": {"VCPU": 2}, "host": "ssd-01"}"""


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(f"shardsched {version('shardsched')}")
        parser.exit()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line.

    In the result, `parser` is the parser of the last command word, such as `list` in `host list`. `run` is the
    command's `module:function`, or None if the command line names no command.
    """
    args, unknown_arguments = _build_parser().parse_known_args(argv)
    if unknown_arguments:
        args.parser.reject_argument(unknown_arguments[0])
    # These options may come both before and after the command. argparse would let the later values replace the earlier
    # ones, so the later values are stored under `command_*` names and merged here.
    args.config_paths += getattr(args, "command_config_paths", [])
    args.as_nova_scheduler |= getattr(args, "command_as_nova_scheduler", False)
    return args


def _build_parser() -> Parser:
    root = Parser(prog="shardsched", description=_DESCRIPTION, epilog=_MAIN_EPILOG)
    root.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    add_config_options(root)
    commands = CommandGroup(root)
    commands.add("demo", "demo:demo", "schedule sample requests on a sample fleet, in a temporary database")
    _add_fleet_commands(commands)
    _add_scheduling_commands(commands)
    _add_resize_commands(commands)
    _add_queue_commands(commands)
    _add_report_commands(commands)
    add_move_commands(commands)
    add_planning_commands(commands)
    _add_admin_commands(commands)
    return root


def _add_fleet_commands(commands: CommandGroup) -> None:
    inventory = commands.add_group("inventory", "load, dump or discover hosts and aggregates")
    load = inventory.add("load", "fleet.inventory:load", "add or replace hosts and aggregates", _INVENTORY_EPILOG)
    load.add_argument("file", metavar="FILE", help="YAML, JSON or CSV; - for standard input")
    text = "print the inventory in a form that `load` accepts"
    inventory.add("dump", "fleet.inventory:dump", text, formats=("yaml", "json", "csv"))
    text = "print an inventory of this machine, with its NUMA topology"
    discover = inventory.add("discover", "fleet.discover:discover", text, formats=("yaml", "json"))
    discover.add_argument("--name", help="the host's name (default: this machine's hostname)")
    text = "CPUs kept for the system, as in 0-1,32-33"
    discover.add_argument("--reserved-cpus", metavar="LIST", default="", help=text)
    discover.add_argument("--sysfs", metavar="DIR", default="/sys", help="where sysfs is mounted (default: /sys)")

    host = commands.add_group("host", "list, enable, disable or remove hosts")
    host_list = host.add("list", "fleet.hosts:list_hosts", "list hosts with their shard and usage")
    host_list.add_argument("--shard", metavar="NAME", help="list only the hosts of this shard")
    _add_host_selection_options(host_list, "only")
    host.add("load", "fleet.host_load:list_load", "list the measured use of hosts' CPUs and memory")
    cpusets = host.add("cpusets", "fleet.hosts:cpusets", "show a host's reserved, shared and exclusive CPUs")
    cpusets.add_argument("name", metavar="NAME", help="a host")
    for name, summary in (
        ("enable", "allow new instances on hosts"),
        ("disable", "stop placing new instances on hosts; existing instances stay"),
        ("remove", "remove hosts that have no instances"),
    ):
        host.add(name, f"fleet.hosts:{name}", summary).add_argument("names", metavar="NAME", nargs="+", help="a host")

    text = "list or remove daemon sets, which run an instance on every matching host"
    daemons = commands.add_group("daemon-set", text)
    daemons.add("list", "fleet.daemon_sets:list_daemon_sets", "list daemon sets and the hosts where they are missing")
    remove = daemons.add("remove", "fleet.daemon_sets:remove", "remove daemon sets and release their instances")
    remove.add_argument("names", metavar="NAME", nargs="+", help="a daemon set")


def _add_scheduling_commands(commands: CommandGroup) -> None:
    for name, run, summary, epilog in (
        ("schedule", "scheduling.schedule:schedule", "place the requests in a file, in order", _SCHEDULE_EPILOG),
        ("adopt", "scheduling.schedule:adopt", "record instances that are already running", _ADOPT_EPILOG),
    ):
        commands.add(name, run, summary, epilog).add_argument("file", metavar="FILE", help=REQUEST_FILE_HELP)
    text = "show how requests would be scheduled, without claiming anything"
    explain = commands.add("explain", "scheduling.schedule:explain", text, _SCHEDULE_EPILOG)
    subject = explain.add_mutually_exclusive_group()
    subject.add_argument("file", metavar="FILE", nargs="?", help=REQUEST_FILE_HELP)
    text = "explain an evacuation of this Nova server (uuid or name), or its boot if it has no host"
    subject.add_argument("--instance", metavar="ID", help=text)
    subject.add_argument("--flavor", metavar="NAME", help="explain booting a server with this Nova flavor (name or id)")
    text = "list every rule that this host fails; with no request, try each flavor in Nova mode, or else 1 VCPU"
    explain.add_argument("--host", metavar="NAME", help=text)
    explain.add_argument("--project", metavar="ID", help="for Nova flavors: the server's project")
    explain.add_argument("--zone", metavar="NAME", help="for Nova flavors: the availability zone")
    text = "release instances; unknown names are not an error"
    release = commands.add("release", "scheduling.schedule:release", text)
    text = "an instance name, or a request id to release all of its instances"
    release.add_argument("ids", metavar="ID", nargs="+", help=text)


def _add_resize_commands(commands: CommandGroup) -> None:
    resize, move, reschedule, confirm, revert = (
        commands.add(name, f"scheduling.resize:{name}", summary)
        for name, summary in (
            ("resize", "resize an instance on its current host"),
            ("move", "claim capacity for an instance on another host; finish with `confirm` or `revert`"),
            ("reschedule", "choose another host for an instance that failed to build"),
            ("confirm", "make moves and leased claims permanent"),
            ("revert", "cancel moves; the instances stay on their current hosts"),
        )
    )
    for parser in (resize, move, reschedule):
        parser.add_argument("name", metavar="ID", help="an instance name, or the id of a single-instance request")
    for parser in (confirm, revert):
        text = "an instance name, or a request id for all of its instances"
        parser.add_argument("names", metavar="ID", nargs="+", help=text)
    for parser in (resize, move):
        text = "a resource class's new amount, or 0 to remove the class; repeatable"
        parser.add_argument("--set", metavar="CLASS=AMOUNT", action="append", default=[], help=text)
        parser.add_argument("--flavor", metavar="NAME", help="a new flavor; the old flavor's extra specs are dropped")
        text = "an extra spec of the new flavor; repeatable"
        parser.add_argument("--spec", metavar="KEY=VALUE", action="append", default=[], help=text)
    move.add_argument("--host", metavar="NAME", help="move to this host only")
    text = "revert the move if it is not confirmed within this time"
    move.add_argument("--lease", metavar="SECONDS", type=parse_positive_int, help=text)
    for parser in (resize, move, reschedule, confirm, revert):
        text = "an idempotency key: a repeat of the command with the same key changes nothing more"
        parser.add_argument("--id", metavar="NAME", help=text)


def _add_queue_commands(commands: CommandGroup) -> None:
    text = "queue the requests in a file until they can be placed"
    submit = commands.add("submit", "scheduling.queue:submit", text, _SUBMIT_EPILOG)
    submit.add_argument("file", metavar="FILE", help=REQUEST_FILE_HELP)
    commands.add("pending", "scheduling.queue:pending", "list queued requests, with the reason why each is waiting")
    for name, summary in (("outcome", "show the status of submitted requests"), ("cancel", "cancel queued requests")):
        parser = commands.add(name, f"scheduling.queue:{name}", summary)
        parser.add_argument("ids", metavar="ID", nargs="+", help="a request id, or the name of one of its instances")


def _add_report_commands(commands: CommandGroup) -> None:
    allocations = commands.add("allocations", "fleet.allocations:allocations", "list placed instances and their hosts")
    text = "only this instance, or the Nova server with this name or UUID; repeatable"
    allocations.add_argument("--instance", dest="instances", metavar="ID", action="append", default=[], help=text)
    _add_host_selection_options(allocations, "only the instances on")
    commands.add("status", "status:status", "show each shard's hosts, workers and usage, and warn of misconfiguration")
    add_history_commands(commands)
    commands.add("audit", "audit:audit", "check usage and constraints, and find leaked allocations in Placement")


def _add_host_selection_options(parser: argparse.ArgumentParser, help_prefix: str) -> None:
    for kind, hosts in (("host", "this host"), ("aggregate", "this aggregate's hosts"), ("zone", "this zone's hosts")):
        text = f"{help_prefix} {hosts}; repeatable"
        parser.add_argument(f"--{kind}", dest=f"{kind}s", metavar="NAME", action="append", default=[], help=text)


def _add_admin_commands(commands: CommandGroup) -> None:
    config = commands.add_group("config", "check the configuration, or import a kube-scheduler configuration")
    text = "list all problems, and show the settings that differ from the defaults"
    config_check = config.add("check", "admin.config_check:check", text)
    config_check.add_argument("--all", action="store_true", help="also show the settings with default values")
    text = "convert a kube-scheduler configuration to profiles"
    config_import = config.add("import", "admin.config_import:import_config", text)
    config_import.add_argument("file", metavar="FILE", help="a KubeSchedulerConfiguration or a Policy; - for stdin")
    database = commands.add_group("db", "create or upgrade the database's schema")
    database.add("sync", "admin.database:sync", "create or upgrade the schema")

    nova = commands.add_group("nova", "check a Nova cloud before replacing nova-scheduler, or mirror it")
    nova.add("check", "admin.nova:check", "replay Nova's stored request specs and list the servers that have a problem")
    text = "keep the mirror of Nova's databases up to date; `serve` also does this"
    nova.add("sync", "admin.nova:sync", text, formats=())

    serve = commands.add("serve", "admin.services:serve", "run a router and every shard's workers", formats=())
    commands.add("router", "admin.services:router", "run a router", formats=())
    worker = commands.add("worker", "admin.services:worker", "run one shard's workers", formats=())
    worker.add_argument("--shard", metavar="NAME", required=True, help="the shard to serve")
    text = "workers per shard (default: 1)"
    serve.add_argument("--workers", metavar="N", type=parse_positive_int, default=1, help=text)
    text = "supervise N worker processes (default: run one worker in this process)"
    worker.add_argument("--workers", metavar="N", type=parse_positive_int, help=text)
