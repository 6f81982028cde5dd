"""The `explain` command, which shows how requests would be scheduled without claiming anything."""

from argparse import Namespace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.requests import read_requests
from shardsched.cli.views.explanation import draw_explanation, exit_status_for_explanation
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_scheduler
from shardsched.model.errors import InvalidInput


def explain(args: Namespace) -> int:
    if args.flavor is None and (args.project or args.zone):
        raise InvalidInput("--project and --zone require --flavor")
    if args.file is None:
        from shardsched.cli.commands.admin.nova import explain as explain_in_nova

        return explain_in_nova(args)
    loaded = load_configuration(args)
    requests = read_requests(args.file)
    screen = Screen()
    status = Exit.DONE
    with Progress("Explaining", len(requests)) as progress, open_scheduler(loaded) as client:
        for index, request in enumerate(requests):
            explanation = client.explain(request)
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
