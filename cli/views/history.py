"""Prints the result of `why`: a past request's route, the shards that it tried, and how its hosts were chosen."""

from shardsched.cli.views.explanation import draw_best_hosts, draw_funnel
from shardsched.cli.views.output import Screen, Styled, abbreviate, format_time, plural
from shardsched.cli.views.resources import format_resources
from shardsched.cli.views.tickets import draw_queue_wait, draw_ticket
from shardsched.model.decision import Candidate, Placed
from shardsched.model.history import Account, Choice, Visit

_MAX_CHOICES = 5
SUCCESS_LABELS = {
    "resize": "resized",
    "move": "moving",
    "planned move": "moved",
    "reschedule": "rescheduled",
    "confirm": "confirmed",
    "revert": "reverted",
}


def draw_past_decision(screen: Screen, record: Account, queried_name: str) -> None:
    """Print one past decision. If `queried_name` is one of its instances, show only that instance's host choice."""
    decision = record.decision
    if record.ticket and not record.visits:
        draw_ticket(screen, record.ticket, queried_name)
        return
    assert decision
    instances = abbreviate(record.instances, 1)
    route = f"{record.route}: {record.route_reason}" if record.route else record.route_reason
    title = "Request" if record.operation in ("schedule", "submit") else record.operation.capitalize()
    screen.field(title, f"{record.request_id}, for {instances}: {format_resources(record.resources)}")
    duration = "" if record.ticket else f", in {1000 * record.seconds:,.1f} ms"
    screen.field("Result", describe_result(record), f" at {format_time(record.answered_at)}{duration}")
    if record.ticket:
        draw_queue_wait(screen, record.ticket, queried_name)
    if record.operation not in ("confirm", "revert", "lapse"):
        screen.field("Route", route)
    if record.shards:
        screen.field("Shards", ", then ".join(record.shards))
    for visit in record.visits:
        screen.line()
        _draw_visit(screen, visit)
    if isinstance(decision, Placed):
        _draw_placement(screen, record, decision, queried_name)
    elif not any((visit.shard, visit.error) == (decision.shard, decision.error) for visit in record.visits):
        # The error did not come from a shard, so it has not been printed yet.
        screen.line(f"  {decision.message}")


def describe_result(record: Account) -> Styled:
    if isinstance(record.decision, Placed):
        return Styled(SUCCESS_LABELS.get(record.operation, "placed"), "green")
    assert record.decision
    return Styled(record.decision.error.value, "yellow")


def _draw_visit(screen: Screen, visit: Visit) -> None:
    result = Styled(visit.error.value, "yellow") if visit.error else Styled("placed", "green")
    details = [f"{plural(visit.attempts, 'attempt')} by {visit.worker}"] if visit.attempts else []
    if visit.resends:
        details.append(f"resent to another worker {plural(visit.resends, 'time')}")
    screen.line(Styled(f"Shard {visit.shard}: ", "bold"), result, f" ({'; '.join(details)})" if details else "")
    if visit.message:
        screen.line(f"  {visit.message}")
    if visit.funnel and visit.funnel[0].left:
        draw_funnel(screen, visit.funnel)


def _draw_placement(screen: Screen, record: Account, decision: Placed, queried_name: str) -> None:
    queried = [placement for placement in decision.placements if placement.instance == queried_name]
    placements = queried or decision.placements
    choices = {choice.instance: choice for choice in record.choices}
    for placement in placements[:_MAX_CHOICES]:
        if choice := choices.get(placement.instance):
            _draw_choice(screen, choice)
        elif record.operation != "schedule":
            screen.line(f"  {placement.instance} is on {placement.host}.")
        else:
            screen.line(f"  {placement.instance} was already on {placement.host}, because the request was a repeat.")
    if hidden_count := len(placements[_MAX_CHOICES:]):
        screen.line(Styled(f"  For the other {hidden_count:,}, give an instance name or use --format json.", "dim"))


def _draw_choice(screen: Screen, choice: Choice) -> None:
    passed = f"{choice.passed:,} of {plural(choice.hosts, 'host')} passed"
    screen.line(f"  {choice.instance} went to ", Styled(choice.host, "bold"), f"; {passed}.")
    runners_up = (Candidate(other.host, other.score, ()) for other in choice.runners_up)
    draw_best_hosts(screen, [Candidate(choice.host, choice.score, choice.shares), *runners_up])
