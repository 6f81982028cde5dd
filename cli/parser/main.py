"""The command line's grammar and help. Nothing heavy is imported here, so that `--help` is instant."""

import argparse
import difflib
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from shardsched.cli.parser.planning import add_planning
from shardsched.cli.views.messages import escape_unprintable

_DESCRIPTION = """\
Picks hosts for instances. A router sends each request to a shard, a worker of that
shard picks the hosts, and one shared database judges every claim."""

_GET_STARTED = """\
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
  0  all done
  1  something was refused or in conflict, or the audit found a fault
  2  bad input or configuration; nothing changed
  3  a service is unreachable

`shardsched COMMAND --help` tells more."""

_INVENTORY = """\
YAML (or the same as JSON):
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

The hosts and aggregates that the file lists are added or replaced, all or none.
A CSV row changes only its own host's memberships. Allocations are never touched."""

_REQUESTS = """\
a request (only `instances` and `resources`, which is per instance, are required):
  {"instances": ["web-1", "web-2"], "resources": {"VCPU": 2, "MEMORY_MB": 4096},
   "flavor": {"name": "ssd.small"}, "project": "shop", "zone": "az1",
   "traits": {"required": ["HW_CPU_X86_AVX2"], "forbidden": []},
   "group": {"name": "web", "policy": "anti-affinity"}}"""

_SUBMITTED = """\
a request is as for `schedule`. Higher `priority` goes first, and a gang is placed whole:
  {"instances": ["job-7-a"], "resources": {"VCPU": 8}, "priority": 10,
   "gang": {"name": "job-7", "size": 3}}"""

_ADOPTED = """\
a request names the host where its instances run:
  {"instances": ["web-1"], "resources": {"VCPU": 2}, "host": "ssd-01"}"""

_REQUEST_FILE = "requests as JSON Lines, JSON or YAML; - for standard input"
_INVALID_CHOICE = re.compile(r"invalid choice: '(.*)' \(choose from (.*)\)")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> NoReturn:
        if choice := _INVALID_CHOICE.search(message):
            message = message.replace(choice[0], f"unknown: {choice[1]!r}", 1)
            known = choice[2].replace("'", "").split(", ")
            is_format = "COMMAND" in message and choice[1] in ("table", "json", "yaml", "csv")
            misplaced = "; --format goes after the command" if is_format else ""
            message += misplaced or _nearest(choice[1], known) or f"; choose from {', '.join(known)}"
        self.exit(2, f"error: {escape_unprintable(message)}\nSee `{self.prog} --help`.\n")

    def option_names(self) -> list[str]:
        return [name for action in self._actions for name in action.option_strings]


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version

        print(f"shardsched {version('shardsched')}")
        parser.exit()


class _Family:
    """A parser's subcommands."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._choices = parser.add_subparsers(title="commands", metavar="COMMAND")
        parser.set_defaults(run=None, parser=parser)

    def family(self, name: str, summary: str) -> "_Family":
        return _Family(self._add(name, summary, None))

    def command(
        self, name: str, run: str, summary: str, epilog: str | None = None, formats: Sequence[str] = ("table", "json")
    ) -> argparse.ArgumentParser:
        """`run` is `module:function` under `commands`."""
        parser = self._add(name, summary, epilog)
        parser.set_defaults(run=run, parser=parser)
        if formats:
            explanation = "json prints one object a line (default: %(default)s)"
            parser.add_argument("--format", "-f", choices=formats, default=formats[0], help=explanation)
        _add_configuration(parser, "later_")
        return parser

    def _add(self, name: str, summary: str, epilog: str | None) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        parser: argparse.ArgumentParser = self._choices.add_parser(
            name, help=summary, description=description, epilog=epilog
        )
        return parser


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """`run` is None when no command was given. `parser` is the parser of the innermost one."""
    root = _build()
    args, unknown = root.parse_known_args(argv)
    if unknown:
        hint = _nearest(unknown[0].partition("=")[0], args.parser.option_names()) if unknown[0][:1] == "-" else ""
        args.parser.error(f"unexpected argument {unknown[0]!r}{hint}")
    # A subcommand's values would replace those given before it, so they are gathered apart.
    args.config_files += getattr(args, "later_config_files", [])
    args.config_dirs += getattr(args, "later_config_dirs", [])
    return args


def _build() -> _Parser:
    root = _Parser(prog="shardsched", description=_DESCRIPTION, epilog=_GET_STARTED)
    root.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    _add_configuration(root, "")
    commands = _Family(root)
    commands.command("demo", "demo:demo", "schedule a mix on a sample fleet, in a temporary database")
    _add_fleet(commands)
    _add_placement(commands)
    _add_changes(commands)
    _add_queue(commands)
    _add_reports(commands)
    add_planning(commands)
    _add_services(commands)
    return root


def _add_configuration(parser: argparse.ArgumentParser, prefix: str) -> None:
    for option, metavar, summary in (
        ("file", "FILE", "a configuration file; repeatable, and the later wins"),
        ("dir", "DIR", "a folder of *.conf files, read after the files; repeatable"),
    ):
        dest = f"{prefix}config_{option}s"
        parser.add_argument(f"--config-{option}", dest=dest, action="append", default=[], metavar=metavar, help=summary)


def _add_fleet(commands: _Family) -> None:
    inventory = commands.family("inventory", "load, dump or discover hosts and aggregates")
    load = inventory.command("load", "fleet.inventory:load", "add or replace hosts and aggregates", _INVENTORY)
    load.add_argument("file", metavar="FILE", help="YAML, JSON or CSV; - for standard input")
    inventory.command(
        "dump", "fleet.inventory:dump", "print the fleet in a form that loads back", None, ("yaml", "json", "csv")
    )
    discover = inventory.command(
        "discover",
        "fleet.discover:discover",
        "print this machine, with its topology, as an inventory",
        None,
        ("yaml", "json"),
    )
    discover.add_argument("--name", help="the host's name (default: this machine's)")
    discover.add_argument("--reserved-cpus", metavar="LIST", default="", help="the system's CPUs, such as 0-1,32-33")
    discover.add_argument("--sysfs", metavar="DIR", default="/sys", help="where sysfs is mounted (default: /sys)")

    host = commands.family("host", "list, enable, disable or remove hosts")
    listing = host.command("list", "fleet.hosts:list_hosts", "show a row per host, with its shard and use")
    listing.add_argument("--shard", metavar="NAME", help="only this shard's hosts")
    cpusets = host.command("cpusets", "fleet.hosts:cpusets", "show a host's reserved, shared and exclusive CPUs")
    cpusets.add_argument("name", metavar="NAME", help="a host")
    for name, summary in (
        ("enable", "let hosts take new instances"),
        ("disable", "keep new instances off hosts; those that they hold stay"),
        ("remove", "remove hosts that hold no instances"),
    ):
        host.command(name, f"fleet.hosts:{name}", summary).add_argument(
            "names", metavar="NAME", nargs="+", help="a host"
        )

    daemons = commands.family("daemon-set", "list or remove the rules that put an instance on every matching host")
    daemons.command("list", "fleet.daemon_sets:list_sets", "show a row per daemon set, with the hosts that lack it")
    remove = daemons.command("remove", "fleet.daemon_sets:remove", "remove daemon sets, and free their instances")
    remove.add_argument("names", metavar="NAME", nargs="+", help="a daemon set")


def _add_placement(commands: _Family) -> None:
    for name, run, summary, epilog in (
        ("schedule", "scheduling.schedule:schedule", "place a file's requests, in order", _REQUESTS),
        ("adopt", "scheduling.schedule:adopt", "record instances that are already running", _ADOPTED),
    ):
        commands.command(name, run, summary, epilog).add_argument("file", metavar="FILE", help=_REQUEST_FILE)
    _add_explain(commands)
    release = commands.command("release", "scheduling.schedule:release", "free instances; an unknown one is no error")
    release.add_argument(
        "ids", metavar="ID", nargs="+", help="an instance's name, or a request's id for all of its instances"
    )


def _add_explain(commands: _Family) -> None:
    summary = "show how requests would be decided; claims nothing"
    explain = commands.command("explain", "scheduling.explain:explain", summary, _REQUESTS)
    subject = explain.add_mutually_exclusive_group(required=True)
    subject.add_argument("file", metavar="FILE", nargs="?", help=_REQUEST_FILE)
    subject.add_argument(
        "--instance", metavar="ID", help="a Nova server's uuid or name: its evacuation, or its boot if it has no host"
    )
    subject.add_argument("--flavor", metavar="NAME", help="a Nova flavor's name or id: a boot with it")
    explain.add_argument("--project", metavar="ID", help="with --flavor, the project that boots")
    explain.add_argument("--zone", metavar="NAME", help="with --flavor, the availability zone")


def _add_changes(commands: _Family) -> None:
    resize, move, reschedule, confirm, revert = (
        commands.command(name, f"scheduling.resize:{name}", summary)
        for name, summary in (
            ("resize", "change an instance's size where it is"),
            ("move", "hold a destination for an instance, until confirm or revert"),
            ("reschedule", "swap the claim of an instance whose build failed to another host"),
            ("confirm", "make moves and leases final"),
            ("revert", "give up moves; the instances stay where they are"),
        )
    )
    for one in (resize, move, reschedule):
        one.add_argument("name", metavar="ID", help="an instance's name, or the id of a request for one instance")
    for many in (confirm, revert):
        many.add_argument("names", metavar="ID", nargs="+", help="an instance's name, or a request's id for all of its")
    for sized in (resize, move):
        listed: dict[str, Any] = {"action": "append", "default": []}
        sized.add_argument("--set", metavar="CLASS=AMOUNT", help="a new amount, 0 for none; repeatable", **listed)
        sized.add_argument("--flavor", metavar="NAME", help="a new flavor, which replaces the old one's extra specs")
        sized.add_argument("--spec", metavar="KEY=VALUE", help="an extra spec of the new flavor; repeatable", **listed)
    move.add_argument("--host", metavar="NAME", help="the only destination that will do")
    move.add_argument(
        "--lease", metavar="SECONDS", type=_positive, help="revert the move unless it is confirmed by then"
    )
    for each in (resize, move, reschedule, confirm, revert):
        each.add_argument("--id", metavar="NAME", help="names this change, so that running it again does nothing more")


def _add_queue(commands: _Family) -> None:
    submit = commands.command(
        "submit", "scheduling.queue:submit", "queue a file's requests until there is room", _SUBMITTED
    )
    submit.add_argument("file", metavar="FILE", help=_REQUEST_FILE)
    commands.command(
        "pending", "scheduling.queue:pending", "show each queued request, with its attempts and latest reason"
    )
    for name, summary in (("outcome", "show how submitted requests stand"), ("cancel", "withdraw queued requests")):
        parser = commands.command(name, f"scheduling.queue:{name}", summary)
        parser.add_argument("ids", metavar="ID", nargs="+", help="a request's id, or one of its instances")


def _add_reports(commands: _Family) -> None:
    commands.command("allocations", "reports:allocations", "show a row per instance, with its host")
    commands.command(
        "status", "reports:status", "show a row per shard: hosts, workers, capacity and use; and any mistakes"
    )
    why = commands.command("why", "why:why", "show how a past request was routed, and why it was placed or refused")
    why.add_argument("id", metavar="ID", help="an instance's name or a request's id")
    commands.command("audit", "reports:audit", "recompute usage and rules, and report any broken promise")


def _add_services(commands: _Family) -> None:
    config = commands.family("config", "check the configuration, or import kube-scheduler's")
    config.command(
        "check", "admin.config_check:check", "show every mistake, and each shard's settings with their sources"
    )
    importing = config.command("import", "admin.config_import:run", "print kube-scheduler's configuration as profiles")
    importing.add_argument("file", metavar="FILE", help="a KubeSchedulerConfiguration or a Policy; - for stdin")
    database = commands.family("db", "create or upgrade the database's schema")
    database.command("sync", "admin.database:sync", "create or upgrade the schema")

    nova = commands.family("nova", "check a Nova cloud before the switch, or mirror it")
    nova.command(
        "check", "admin.nova:check", "replay the cloud's stored requests, and list the servers that have a problem"
    )
    nova.command("sync", "admin.nova:sync", "keep the mirror of Nova's databases; `serve` does this too", formats=())

    serve = commands.command("serve", "admin.services:serve", "run a router and every shard's workers", formats=())
    commands.command("router", "admin.services:router", "run a router", formats=())
    worker = commands.command("worker", "admin.services:worker", "run one shard's workers", formats=())
    worker.add_argument("--shard", metavar="NAME", required=True, help="the shard to serve")
    serve.add_argument("--workers", metavar="N", type=_positive, default=1, help="workers a shard (default: 1)")
    worker.add_argument(
        "--workers", metavar="N", type=_positive, help="keep N worker processes running (default: be the one worker)"
    )


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _nearest(word: str, known: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
