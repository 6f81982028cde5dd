"""Prints the result of `why`: a past request's route, the shards that it tried, and how its hosts were chosen.

A `HistoryRecord` is about one request. It has a `ShardVisit` for each shard that was tried, a `HostChoice` for each
instance that was given a host, and a `ticket` if the request was queued.
"""

from shardsched.cli.views.output import Screen, Styled, abbreviate, format_time, plural
from shardsched.cli.views.resources import format_resources
from shardsched.cli.views.scheduling.explanation import draw_best_hosts, draw_funnel
from shardsched.cli.views.scheduling.tickets import draw_queue_wait, draw_ticket
from shardsched.cli.views.server_names import ServerNames
from shardsched.model.decision import Candidate, Placed
from shardsched.model.reports.history import HistoryRecord, HostChoice, ShardVisit

_MAX_CHOICES = 5
# The result to print for a successful operation. A "planned move" is a Nova migration run by `drain` or `rebalance`.
SUCCESS_LABELS = {
    "resize": "resized",
    "move": "moving",
    "planned move": "moved",
    "reschedule": "rescheduled",
    "confirm": "confirmed",
    "revert": "reverted",
}


def draw_past_decision(screen: Screen, record: HistoryRecord, queried_name: str, names: ServerNames) -> None:
    """Print one past decision. If `queried_name` is one of its instances, show only that instance's host choice."""
    decision = record.decision
    if record.ticket and not record.visits:
        _draw_request(screen, record, queried_name, names)
        draw_ticket(screen, record.ticket, queried_name)
        return
    assert decision
    route = f"{record.route}: {record.route_reason}" if record.route else record.route_reason
    _draw_request(screen, record, queried_name, names)
    duration = "" if record.ticket else f", in {1000 * record.seconds:,.1f} ms"
    screen.field("Result", describe_result(record), f" at {format_time(record.answered_at)}{duration}")
    if record.ticket:
        draw_queue_wait(screen, record.ticket, queried_name)
    # The three operations below have no route. A `lapse` is the expiry of a lease, or of an unconfirmed move.
    if record.operation not in ("confirm", "revert", "lapse"):
        screen.field("Route", route)
    if record.shards:
        screen.field("Shards", ", then ".join(record.shards))
    for visit in record.visits:
        screen.line()
        _draw_visit(screen, visit, is_placed=isinstance(decision, Placed))
    if isinstance(decision, Placed):
        if record.visits and all(visit.error for visit in record.visits):
            screen.line()
            screen.line("The router then looked in the database, and found that the request had been placed.")
        _draw_placement(screen, record, decision, queried_name, names)
    elif record.visits and not record.visits[-1].error:
        # The last shard chose a host, but a later step failed, such as the claim in Placement.
        screen.line(f"  The request failed after that: {decision.message}")
    elif not any((visit.shard, visit.error) == (decision.shard, decision.error) for visit in record.visits):
        # The error did not come from a shard, so it has not been printed yet.
        screen.line(f"  {decision.message}")


def _draw_request(screen: Screen, record: HistoryRecord, queried_name: str, names: ServerNames) -> None:
    queried_first = sorted(record.instances, key=lambda instance: instance != queried_name)
    instances = abbreviate([*map(names.label, queried_first)], 1)
    title = "Request" if record.operation in ("schedule", "submit") else record.operation.capitalize()
    resources = f": {format_resources(record.resources)}" if record.resources else ""
    screen.field(title, f"{record.request_id}, for {instances}{resources}")
    details = {"Flavor": record.flavor, "Project": record.project, "Zone": record.zone}
    for title, value in (details | {"Source": record.source_host, "Reason": record.reason}).items():
        if value:
            screen.field(title, value)


def describe_result(record: HistoryRecord) -> Styled:
    if isinstance(record.decision, Placed):
        # For a resize from Nova, the scheduler only chooses a host, so the result is "placed" and not "resized".
        # A placement has `nodes` only if the request came from Nova.
        is_nova_resize = record.operation == "resize" and any(each.nodes for each in record.decision.placements)
        return Styled("placed" if is_nova_resize else SUCCESS_LABELS.get(record.operation, "placed"), "green")
    assert record.decision
    return Styled(record.decision.error.value, "yellow")


def _draw_visit(screen: Screen, visit: ShardVisit, *, is_placed: bool) -> None:
    success = Styled("placed", "green") if is_placed else "chose a host"
    result = Styled(visit.error.value, "yellow") if visit.error else success
    details = [f"{plural(visit.attempts, 'attempt')} by {visit.worker}"] if visit.attempts else []
    if visit.resends:
        details.append(f"resent to another worker {plural(visit.resends, 'time')}")
    screen.line(Styled(f"Shard {visit.shard}: ", "bold"), result, f" ({'; '.join(details)})" if details else "")
    if visit.message:
        screen.line(f"  {visit.message}")
    # The funnel has the number of hosts left after each filter. It is not shown for a shard that had no hosts.
    if visit.funnel and visit.funnel[0].left:
        draw_funnel(screen, visit.funnel)


def _draw_placement(
    screen: Screen, record: HistoryRecord, decision: Placed, queried_name: str, names: ServerNames
) -> None:
    queried_placements = [placement for placement in decision.placements if placement.instance == queried_name]
    placements = queried_placements or decision.placements
    choices = {choice.instance: choice for choice in record.choices}
    for placement in placements[:_MAX_CHOICES]:
        instance = names.get(placement.instance) or placement.instance
        if choice := choices.get(placement.instance):
            _draw_choice(screen, instance, choice)
        elif record.operation in ("schedule", "boot") and not all(visit.error for visit in record.visits):
            screen.line(f"  {instance} was already on {placement.host}, because the request was a repeat.")
        else:
            screen.line(f"  {instance} is on {placement.host}.")
    if hidden_count := len(placements[_MAX_CHOICES:]):
        screen.line(Styled(f"  To see the other {hidden_count:,}, name an instance or use --format json.", "dim"))


def _draw_choice(screen: Screen, instance: str, choice: HostChoice) -> None:
    passed = f"{choice.passed:,} of {plural(choice.hosts, 'host')} passed"
    screen.line(f"  {instance} went to ", Styled(choice.host, "bold"), f"; {passed}.")
    runners_up = (Candidate(other.host, other.score, ()) for other in choice.runners_up)
    draw_best_hosts(screen, [Candidate(choice.host, choice.score, choice.shares), *runners_up])
