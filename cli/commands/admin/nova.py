"""The commands for an OpenStack Nova cloud: `nova check`, `nova sync`, and `explain` with --instance or --flavor."""

from argparse import Namespace
from collections import Counter

from msgspec.structs import replace

from shardsched.adapters.nova.check.replay import ReplayFinding
from shardsched.adapters.nova.mirror.stored_specs import StoredSpecs
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.cli.configuration import config_loader, load_configuration
from shardsched.cli.services import launchers
from shardsched.cli.services import nova as nova_wiring
from shardsched.cli.views import messages
from shardsched.cli.views.explanation import draw_explanation, exit_status_for_explanation
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, Styled, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.model.decision import Failed
from shardsched.model.errors import ErrorCode, InvalidInput, Unreachable, quoted

_PROBLEM_LABELS = {"unsupported": "unsupported", "cannot_evacuate": "cannot be evacuated", "routes_away": "routed away"}


def sync(args: Namespace) -> int:
    load = config_loader(args)
    nova_wiring.require_nova_mode(load().settings, "`nova sync`")
    return launchers.run_service(load, nova_wiring.SyncProcess)


def check(args: Namespace) -> int:
    settings = load_configuration(args).settings
    findings: list[ReplayFinding] = []
    with nova_wiring.open_replay(settings, nova_wiring.require_nova_mode(settings, "`nova check`")) as replay:
        replay.translator.check_placement()
        servers, cell_errors = replay.stored_specs.servers()
        with Progress("Replaying", len(servers)) as progress:
            for server_findings in replay.findings(servers):
                findings += server_findings
                progress.advance(1)
    if args.format == "json":
        print_json(findings)
    else:
        _draw_findings(findings, len(servers))
    for cell_error in cell_errors:
        messages.error(f"the servers of a Nova cell were not checked: {cell_error}")
    if cell_errors:
        return Exit.UNREACHABLE
    return Exit.REFUSED if findings else Exit.DONE


def explain(args: Namespace) -> int:
    settings = load_configuration(args).settings
    nova = nova_wiring.require_nova_mode(settings, "--flavor" if args.instance is None else "--instance")
    try:
        with Progress("Explaining"), nova_wiring.open_replay(settings, nova) as replay:
            request = replay.translate(_load_request_spec(args, replay.stored_specs)).request
            explanation = replay.explain(request)
    except Refusal as refusal:
        if args.format == "json":
            print_json([Failed(ErrorCode.NO_VALID_HOST, str(refusal))])
        else:
            Screen().field("Result", Styled(ErrorCode.NO_VALID_HOST.value, "red"), f": {refusal}")
        return Exit.REFUSED
    if args.format == "json":
        print_json([explanation])
    else:
        draw_explanation(Screen(), request, explanation)
    return exit_status_for_explanation(explanation)


def _load_request_spec(args: Namespace, stored: StoredSpecs) -> RequestSpec:
    if args.instance is None:
        return replace(stored.boot_spec(args.flavor), project_id=args.project, availability_zone=args.zone)
    servers, cell_errors = stored.servers(name_or_uuid=args.instance)
    if len(servers) > 1:
        uuids = ", ".join(server.uuid for server in servers[:5])
        raise InvalidInput(f"{len(servers)} servers are named {quoted(args.instance)}; give a uuid, such as {uuids}")
    if not servers:
        not_found = InvalidInput(f"Nova has no server {quoted(args.instance)}")
        raise Unreachable(cell_errors[0]) if cell_errors else not_found
    [(_, spec)] = stored.specs(servers)
    if isinstance(spec, Refusal):
        raise spec
    return spec


def _draw_findings(findings: list[ReplayFinding], server_count: int) -> None:
    screen = Screen()
    if findings:
        labels = {problem: Styled(label, "yellow") for problem, label in _PROBLEM_LABELS.items()}
        rows = ((row.instance, row.name, row.host or "-", labels[row.problem], row.detail) for row in findings)
        screen.table(["INSTANCE", "NAME", "HOST", "PROBLEM", "DETAIL"], rows)
        screen.line()
    totals = Counter[str](finding.problem for finding in findings)
    summary = ", ".join(f"{totals[problem]:,} {label}" for problem, label in _PROBLEM_LABELS.items())
    screen.line(f"Replayed {plural(server_count, 'server')}: {summary}.")
