"""Prints the result of `explain`: the route, then each shard's filter steps and best hosts.

A "trial" is the dry run of the request in one shard, or on one compute node. `Explanation.nodes` is set only with
--host, and has a trial for each of that host's nodes.
"""

from collections.abc import Mapping, Sequence

from shardsched.cli.views.messages import Exit, exit_status_for
from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, abbreviate, plural
from shardsched.cli.views.resources import format_resources
from shardsched.cli.views.server_names import ServerNames
from shardsched.model.decision import Candidate, Explanation, Failed, FunnelStep, NodeTrial, ShardTrial
from shardsched.model.requests.request import Request


def exit_status_for_explanation(explanation: Explanation | Failed) -> Exit:
    if isinstance(explanation, Failed):
        return exit_status_for(explanation.error)
    is_host_rejected = explanation.nodes and all(node.failed_rules for node in explanation.nodes)
    return Exit.DONE if explanation.fits and not is_host_rejected else Exit.REFUSED


def draw_explanation(
    screen: Screen, request: Request, explanation: Explanation | Failed, names: ServerNames | None = None
) -> None:
    instances = [*map(names.label, request.instances)] if names else request.instances
    screen.field("Request", f"{abbreviate(instances, 1)}: {format_resources(request.resources)}")
    if isinstance(explanation, Failed):
        screen.field("Result", Styled(explanation.error.value, "red"), f": {explanation.message}")
        return
    screen.field("Route", explanation.route_reason)
    screen.field("Shards", ", then ".join(explanation.shards))
    if explanation.nodes:
        screen.field("Result", explanation.message)
        for node in explanation.nodes:
            screen.line()
            _draw_node(screen, node, explanation, len(request.instances))
        return
    order = {shard: index for index, shard in enumerate(explanation.shards)}
    trials: list[Explanation | ShardTrial] = [explanation, *explanation.others]
    for trial in sorted(trials, key=lambda trial: order.get(trial.shard, len(order))):
        screen.line()
        _draw_trial(screen, trial)


def draw_host_by_flavor(screen: Screen, host: str, results: Mapping[str, Explanation | Failed]) -> None:
    """Print which flavors one host can take, and why the others fail. Flavors with the same failure share a row."""
    # A failure is a (rule, reason) pair. The dicts whose values are None serve as ordered sets.
    flavors_by_failure: dict[tuple[str, str], dict[str, None]] = {}
    warnings: dict[str, None] = {}
    accepted_flavors = []
    for flavor, result in results.items():
        if isinstance(result, Failed):
            failures = [(result.error.value, result.message)]
        else:
            warnings |= {warning: None for node in result.nodes for warning in node.warnings}
            is_rejected = all(node.failed_rules for node in result.nodes)
            failed_rules = [rule for node in result.nodes for rule in node.failed_rules] if is_rejected else []
            failures = [(failed_rule.rule, failed_rule.reason) for failed_rule in failed_rules]
        if not failures:
            accepted_flavors.append(flavor)
        for failure in failures:
            flavors_by_failure.setdefault(failure, {})[flavor] = None
    summary = f"can take {len(accepted_flavors):,} of {plural(len(results), 'flavor')}"
    if accepted_flavors:
        summary += f": {abbreviate(accepted_flavors)}"
    screen.line(Styled(f"Host {host}: ", "bold"), summary)
    for warning in warnings:
        screen.line(Styled(f"  Note that {warning}.", "yellow"))
    rows = [
        ["all" if len(flavors) == len(results) else abbreviate(list(flavors), 3), *failure]
        for failure, flavors in sorted(flavors_by_failure.items(), key=lambda item: -len(item[1]))
    ]
    if rows:
        screen.line()
        screen.table(["FLAVORS", "RULE", "WHY IT FAILS"], rows, indent=2)


def _draw_node(screen: Screen, node: NodeTrial, explanation: Explanation, instance_count: int) -> None:
    name = node.host if node.node == node.host else f"{node.host}, node {node.node},"
    verdict = Styled("passes every rule", "green")
    if node.failed_rules:
        verdict = Styled(f"fails {plural(len(node.failed_rules), 'rule')}", "yellow")
    rank = f", and its score ranks number {node.rank:,} there" if node.rank else ""
    scope = f" for the first of the {instance_count:,} instances" if instance_count > 1 else ""
    screen.line(Styled(f"Host {name} in shard {node.shard}: ", "bold"), verdict, scope, rank)
    for warning in node.warnings:
        screen.line(Styled(f"  Note that {warning}.", "yellow"))
    if node.failed_rules:
        screen.line()
        screen.table(["RULE", "WHY IT FAILS"], [[each.rule, each.reason] for each in node.failed_rules], indent=2)
    elif node.candidate:
        # For comparison, show the shard's best host above this node's scores.
        better_hosts = explanation.best[:1] if explanation.shard == node.shard and node.rank != 1 else ()
        draw_best_hosts(screen, [*better_hosts, node.candidate], "HOST")


def _draw_trial(screen: Screen, trial: Explanation | ShardTrial) -> None:
    verdict = Styled("can take it", "green") if trial.fits else Styled("cannot take it", "yellow")
    profile = f", profile {trial.profile}" if trial.profile else ""
    screen.line(Styled(f"Shard {trial.shard}{profile}: ", "bold"), verdict)
    screen.line(f"  {trial.message}")
    if trial.funnel:  # The host count after each filter.
        draw_funnel(screen, trial.funnel, trial.reasons)
    if trial.best:
        draw_best_hosts(screen, trial.best)
        if trial.tied > 1:
            screen.line(Styled(f"  {trial.tied:,} hosts have the best score; one is picked at random.", "dim"))


def draw_funnel(screen: Screen, funnel: Sequence[FunnelStep], reasons: Mapping[str, str] | None = None) -> None:
    """Print the funnel: the number of hosts that are left after each filter step."""
    rows: list[list[TableCell]] = []
    total_hosts = hosts_before = funnel[0].left
    for step in funnel:
        removed = f"-{hosts_before - step.left:,}" if step.left < hosts_before else ""
        bar = Styled(screen.bar(step.left / total_hosts), "cyan") if step.left else Styled("none left", "red")
        rows.append([step.step, removed, step.left, bar])
        hosts_before = step.left
    screen.line()
    screen.table(["STEP", RightAligned("REMOVED"), RightAligned("HOSTS LEFT"), ""], rows, indent=2)
    if reasons:
        screen.line()
        screen.table(["STEP", "WHY IT REMOVED THOSE HOSTS"], reasons.items(), indent=2)


def draw_best_hosts(screen: Screen, best: Sequence[Candidate], heading: str = "BEST HOSTS") -> None:
    """Print each host's score, and each weigher's "share", which is its contribution to that score."""
    multipliers: dict[str, set[float]] = {}
    for candidate in best:
        for share in candidate.shares:
            multipliers.setdefault(share.weigher, set()).add(share.multiplier)
    # Aggregates can override a multiplier. The heading shows the multiplier only if it is the same for all hosts.
    titles = [f"{weigher} x{min(values):g}" if len(values) == 1 else weigher for weigher, values in multipliers.items()]
    rows = []
    for candidate in best:
        cell_by_weigher = {share.weigher: f"{share.share:z.3f} ({share.raw:z,.10g})" for share in candidate.shares}
        weigher_cells = (cell_by_weigher.get(weigher, "") for weigher in multipliers)
        rows.append([candidate.host, f"{candidate.score:z.3f}", *weigher_cells])
    screen.line()
    screen.table([heading, *(RightAligned(title) for title in ("SCORE", *titles))], rows, indent=2)
    if multipliers:
        screen.line(Styled("  A weigher's column shows its share of the score, and its raw value in brackets.", "dim"))
