"""`capacity` and `plan`."""

from argparse import Namespace

from shardsched.api.validation.runtime_classes import with_overhead
from shardsched.cli.commands.planning.current_fleet import open_current_fleet, require_between
from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.inventory.reader import read_checked_inventory
from shardsched.cli.files.inventory.writer import to_yaml
from shardsched.cli.files.requests import read_requests
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_bytes, print_json
from shardsched.cli.views.planning import draw_capacities, draw_plan, summarize_plan
from shardsched.cli.views.progress import Progress
from shardsched.conf.settings import Settings
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.request import Request
from shardsched.planning.capacity.fleet_plan import Question, plan_fleet
from shardsched.planning.capacity.remaining import capacity as count_capacity


def capacity(args: Namespace) -> int:
    settings = load_configuration(args).settings
    requests, found = _given(args, settings), []
    with Progress("Counting") as progress, open_current_fleet(settings) as present:
        for request in requests or present.boots(args.flavor, args.project, args.zone, None):
            with present.snapshot.sandbox(settings) as sandbox:
                found.append(count_capacity(sandbox, request, progress.advance))
    if args.format == "json":
        print_json(found)
    else:
        draw_capacities(Screen(), found)
    return Exit.DONE


def plan(args: Namespace) -> int:
    settings = load_configuration(args).settings
    require_between("--empty", args.empty, 0, limits.HOSTS)
    require_between("--count", args.count, 1, limits.HOSTS)
    if args.count and not args.flavor:
        raise InvalidInput("--count goes only with --flavor")
    requests = _given(args, settings)
    kinds = read_checked_inventory(args.kinds, settings) if args.kinds else None
    with Progress("Planning") as progress, open_current_fleet(settings) as present:
        if args.flavor:
            requests = present.boots(args.flavor, args.project, args.zone, args.count or 1)
            _require_foreseeable(requests[0], has_kinds=kinds is not None)
        question = Question(requests, args.empty, asked=present.asked(wanted=args.empty > 0))
        if kinds:
            question = question._replace(kinds=kinds.inventory, memberships=kinds.memberships)
        result, inventory = plan_fleet(present.snapshot, settings, question, progress.advance)
    if args.format == "json":
        print_json([result])
    elif args.format == "yaml":
        print_bytes([to_yaml(inventory).encode()])
        messages.note(summarize_plan(result))
    else:
        draw_plan(Screen(), result)
    return Exit.REFUSED if result.unplaced else Exit.DONE


def _require_foreseeable(boot: Request, *, has_kinds: bool) -> None:
    """Only Placement and the computes know what a host that Nova does not have yet would offer."""
    if boot.overrides.provider_slots is not None or boot.overrides.guest:
        cause = "`plan` cannot foresee the NUMA cells, PCI devices or nested providers that this flavor needs"
        raise InvalidInput(f"{cause}; `capacity` says how many fit now")
    if has_kinds and any(rule.field == "aggregate" and not rule.negate for rule in boot.overrides.node_rules):
        raise InvalidInput("this boot needs a zone or an aggregate of Nova's, and the hosts of --kinds are in none")


def _given(args: Namespace, settings: Settings) -> list[Request]:
    if args.flavor is None and (args.project or args.zone):
        raise InvalidInput("--project and --zone go only with --flavor")
    if args.flavor is not None and settings.nova is None:
        raise InvalidInput("--flavor needs Nova mode: pass nova.conf, which sets [api_database] connection")

    def check(request: Request) -> None:
        if request.runtime_class:
            with_overhead(request, settings.router.runtime_classes)

    return [] if args.file is None else read_requests(args.file, check)
