"""Prints the result of `explain`: the route, then each shard's filter steps and best hosts."""

from collections.abc import Sequence

from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, abbreviate
from shardsched.cli.views.resources import format_resources
from shardsched.model.decision import Candidate, Explanation, Failed, FunnelStep, ShardTrial
from shardsched.model.request import Request


def exit_status_for_explanation(explanation: Explanation | Failed) -> Exit:
    if isinstance(explanation, Failed):
        return exit_status_for(explanation.error)
    return Exit.DONE if explanation.fits else Exit.REFUSED


def draw_explanation(screen: Screen, request: Request, explanation: Explanation | Failed) -> None:
    screen.field("Request", f"{abbreviate(request.instances, 1)}: {format_resources(request.resources)}")
    if isinstance(explanation, Failed):
        screen.field("Result", Styled(explanation.error.value, "red"), f": {explanation.message}")
        return
    screen.field("Route", explanation.route_reason)
    screen.field("Shards", ", then ".join(explanation.shards))
    order = {shard: index for index, shard in enumerate(explanation.shards)}
    trials: list[Explanation | ShardTrial] = [explanation, *explanation.others]
    for trial in sorted(trials, key=lambda trial: order.get(trial.shard, len(order))):
        screen.line()
        _draw_trial(screen, trial)


def _draw_trial(screen: Screen, trial: Explanation | ShardTrial) -> None:
    verdict = Styled("can take it", "green") if trial.fits else Styled("cannot take it", "yellow")
    profile = f", profile {trial.profile}" if trial.profile else ""
    screen.line(Styled(f"Shard {trial.shard}{profile}: ", "bold"), verdict)
    screen.line(f"  {trial.message}")
    if trial.funnel:
        draw_funnel(screen, trial.funnel)
    if trial.best:
        draw_best_hosts(screen, trial.best)
        if trial.tied > 1:
            screen.line(Styled(f"  {trial.tied:,} hosts have the best score; one is picked at random.", "dim"))


def draw_funnel(screen: Screen, funnel: Sequence[FunnelStep]) -> None:
    """Print the funnel: the number of hosts that are left after each filter step."""
    rows: list[list[TableCell]] = []
    total_hosts = before = funnel[0].left
    for step in funnel:
        removed = f"-{before - step.left:,}" if step.left < before else ""
        bar = Styled(screen.bar(step.left / total_hosts), "cyan") if step.left else Styled("none left", "red")
        rows.append([step.step, removed, step.left, bar])
        before = step.left
    screen.line()
    screen.table(["STEP", RightAligned("REMOVED"), RightAligned("HOSTS LEFT"), ""], rows, indent=2)


def draw_best_hosts(screen: Screen, best: Sequence[Candidate]) -> None:
    multipliers: dict[str, set[float]] = {}
    for candidate in best:
        for share in candidate.shares:
            multipliers.setdefault(share.weigher, set()).add(share.multiplier)
    # Aggregates can override a multiplier. The heading shows the multiplier only if all listed hosts share it.
    titles = [f"{weigher} x{min(values):g}" if len(values) == 1 else weigher for weigher, values in multipliers.items()]
    rows = []
    for candidate in best:
        shares = {share.weigher: f"{share.share:z.3f} ({share.raw:z,.10g})" for share in candidate.shares}
        rows.append([candidate.host, f"{candidate.score:z.3f}", *(shares.get(name, "") for name in multipliers)])
    screen.line()
    screen.table(["BEST HOSTS", *(RightAligned(title) for title in ("SCORE", *titles))], rows, indent=2)
    if multipliers:
        screen.line(Styled("  Each weigher's share of the score, with its raw value in brackets.", "dim"))
