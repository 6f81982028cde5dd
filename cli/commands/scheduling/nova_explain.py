"""The `explain` command for a Nova cloud: with --instance, with --flavor, or with --host alone.

A `Replay` translates a RequestSpec and schedules it in this process as a dry run.
"""

from argparse import Namespace

import msgspec
from msgspec.structs import replace

from shardsched.adapters.nova.check.replay import Replay
from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.cli.commands.planning.current_fleet import read_zones, warn_of_project_name
from shardsched.cli.server_names import read_server_names, require_server
from shardsched.cli.services import nova as nova_wiring
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, Styled, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.views.scheduling.explanation import (
    draw_explanation,
    draw_host_by_flavor,
    exit_status_for_explanation,
)
from shardsched.conf.settings import NovaSettings, Settings
from shardsched.model.decision import Explanation, Failed
from shardsched.model.errors import ErrorCode, InvalidInput


def explain(args: Namespace, settings: Settings) -> int:
    nova = nova_wiring.require_nova_mode(settings, "--flavor" if args.instance is None else "--instance")
    if args.instance is None and args.flavor is None:
        return _explain_every_flavor(args, settings, nova)
    try:
        with Progress("Explaining"), nova_wiring.open_replay(settings, nova, args.host) as replay:
            request = replay.translate(_load_request_spec(args, settings, nova, replay)).request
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
        names = None if args.instance is None else read_server_names(settings, request.instances)
        draw_explanation(Screen(), request, explanation, names)
    return exit_status_for_explanation(explanation)


def _explain_every_flavor(args: Namespace, settings: Settings, nova: NovaSettings) -> int:
    """Try a boot of each flavor on the host. The command succeeds if the host can take any of them."""
    results: dict[str, Explanation | Failed] = {}
    with nova_wiring.open_replay(settings, nova, args.host) as replay:
        zone = _check_project_and_zone(args, settings, replay)
        if not (flavors := replay.flavor_names()):
            raise InvalidInput("Nova has no flavors to try on the host; give a FILE or --instance")
        with Progress("Explaining", len(flavors)) as progress:
            for flavor in flavors:
                try:
                    request = replay.boot_request(flavor, args.project, zone)
                except InvalidInput as error:
                    results[flavor] = Failed(ErrorCode.NO_VALID_HOST, str(error))
                else:
                    results[flavor] = replay.explain(request)
                progress.advance(1)
    if args.format == "json":
        print_json(msgspec.to_builtins(result) | {"flavor": flavor} for flavor, result in results.items())
    else:
        draw_host_by_flavor(Screen(), args.host, results)
    return min(map(exit_status_for_explanation, results.values()))


def _load_request_spec(args: Namespace, settings: Settings, nova: NovaSettings, replay: Replay) -> RequestSpec:
    stored_specs = replay.stored_specs
    if args.instance is None:
        zone = _check_project_and_zone(args, settings, replay)
        return replace(stored_specs.boot_spec(args.flavor), project_id=args.project, availability_zone=zone)
    [(_server, spec)] = stored_specs.specs([require_server(nova, args.instance)])
    if isinstance(spec, Refusal):
        raise spec
    return spec


def _check_project_and_zone(args: Namespace, settings: Settings, replay: Replay) -> str | None:
    """Warn if --project is not an id, and return --zone as Nova spells it. Raises InvalidInput for an unknown zone."""
    warn_of_project_name(args.project)
    return None if args.zone is None else read_zones(replay.ledger, settings).require_known(args.zone)
