"""`nova check`, `nova sync`, and `explain` for a Nova server or flavor."""

import functools
from argparse import Namespace
from collections import Counter

from msgspec.structs import replace

from shardsched.adapters.nova.check.replay import Finding
from shardsched.adapters.nova.check.stored_specs import Stored
from shardsched.adapters.nova.request_spec.cloud import Refusal
from shardsched.adapters.nova.rpc.objects import RequestSpec
from shardsched.cli.configuration import load_configuration
from shardsched.cli.services import launchers
from shardsched.cli.services import nova as nova_wiring
from shardsched.cli.views import messages
from shardsched.cli.views.explanation import draw_explanation
from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import Cell, Screen, Styled, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.conf import loading
from shardsched.model.decision import Explanation, Failed
from shardsched.model.errors import ErrorCode, InvalidInput, Unreachable, quoted

_PROBLEMS = {"unsupported": "unsupported", "cannot_evacuate": "cannot be evacuated", "routes_away": "routed away"}


def sync(args: Namespace) -> int:
    load = functools.partial(loading.load, args.config_files, args.config_dirs)
    nova_wiring.require_nova_mode(load().settings, "`nova sync`")
    return launchers.run_service(load, nova_wiring.SyncProcess)


def check(args: Namespace) -> int:
    settings = load_configuration(args).settings
    findings: list[Finding] = []
    with nova_wiring.open_replay(settings, nova_wiring.require_nova_mode(settings, "`nova check`")) as replay:
        replay.translator.check_placement()
        servers, troubles = replay.stored.servers()
        with Progress("Replaying", len(servers)) as progress:
            for found in replay.findings(servers):
                findings += found
                progress.advance(1)
    if args.format == "json":
        print_json(findings)
    else:
        _draw(findings, len(servers))
    for trouble in troubles:
        messages.error(f"its servers were not checked: {trouble}")
    return Exit.UNREACHABLE if troubles else Exit.REFUSED if findings else Exit.DONE


def explain(args: Namespace) -> int:
    settings = load_configuration(args).settings
    nova = nova_wiring.require_nova_mode(settings, "--flavor" if args.instance is None else "--instance")
    try:
        with Progress("Explaining"), nova_wiring.open_replay(settings, nova) as replay:
            request = replay.translation(_subject(args, replay.stored)).request
            answer = replay.explain(request)
    except Refusal as refusal:
        if args.format == "json":
            print_json([Failed(ErrorCode.NO_VALID_HOST, str(refusal))])
        else:
            Screen().line(Styled("Result   ", "bold"), Styled(ErrorCode.NO_VALID_HOST.value, "red"), f": {refusal}")
        return Exit.REFUSED
    if args.format == "json":
        print_json([answer])
    else:
        draw_explanation(Screen(), request, answer)
    return _status_of(answer)


def _status_of(answer: Explanation | Failed) -> Exit:
    if isinstance(answer, Failed):
        return exit_status_for(answer.error)
    return Exit.DONE if answer.fits else Exit.REFUSED


def _subject(args: Namespace, stored: Stored) -> RequestSpec:
    if args.instance is None:
        return replace(stored.boot_of(args.flavor), project_id=args.project, availability_zone=args.zone)
    servers, troubles = stored.servers(named=args.instance)
    if servers[1:]:
        uuids = ", ".join(server.uuid for server in servers[:5])
        raise InvalidInput(f"{len(servers)} servers are named {quoted(args.instance)}; give a uuid, such as {uuids}")
    if not servers:
        raise Unreachable(troubles[0]) if troubles else InvalidInput(f"Nova has no server {quoted(args.instance)}")
    [(_, spec)] = stored.specs(servers)
    if isinstance(spec, Refusal):
        raise spec
    return spec


def _draw(findings: list[Finding], servers: int) -> None:
    screen = Screen()
    rows: list[list[Cell]] = [
        [found.instance, found.name, found.host or "-", Styled(_PROBLEMS[found.problem], "yellow"), found.detail]
        for found in findings
    ]
    if rows:
        screen.table(["INSTANCE", "NAME", "HOST", "PROBLEM", "DETAIL"], rows)
        screen.line()
    totals = Counter[str](found.problem for found in findings)
    summary = ", ".join(f"{totals[problem]:,} {words}" for problem, words in _PROBLEMS.items())
    screen.line(f"Replayed {plural(servers, 'server')}: {summary}.")
