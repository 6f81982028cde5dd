"""An account of a past request: its route, each shard that it tried, and why it got its hosts or none."""

import datetime

from shardsched.cli.views.explanation import draw_best_hosts, draw_funnel
from shardsched.cli.views.output import Screen, Styled, abbreviate, plural
from shardsched.cli.views.resources import format_resources
from shardsched.cli.views.tickets import draw_queue_wait, draw_ticket
from shardsched.model.decision import Candidate, Placed
from shardsched.model.history import Account, Choice, Visit

_CHOICES_SHOWN = 5
_DONE = {
    "resize": "resized",
    "move": "moving",
    "reschedule": "rescheduled",
    "confirm": "confirmed",
    "revert": "reverted",
}


def draw_account(screen: Screen, account: Account, asked: str) -> None:
    """If `asked` is one of the request's instances, only that one's choice is drawn."""
    decision = account.decision
    if account.ticket and not account.visits:
        draw_ticket(screen, account.ticket, asked)
        return
    assert decision
    instances = abbreviate(account.instances, 1)
    when = datetime.datetime.fromtimestamp(account.answered_at, datetime.UTC)
    route = f"{account.route}: {account.route_reason}" if account.route else account.route_reason
    done = _DONE.get(account.operation, "placed")
    result = Styled(done, "green") if isinstance(decision, Placed) else Styled(decision.error.value, "yellow")
    title = "Request" if account.operation in ("schedule", "submit") else account.operation.capitalize()
    screen.line(
        Styled(f"{title:8} ", "bold"), f"{account.request_id}, for {instances}: {format_resources(account.resources)}"
    )
    took = "" if account.ticket else f", in {1000 * account.seconds:,.1f} ms"
    screen.line(Styled("Result   ", "bold"), result, f" at {when:%Y-%m-%d %H:%M:%S} UTC{took}")
    if account.ticket:
        draw_queue_wait(screen, account.ticket, asked)
    if account.operation not in ("confirm", "revert", "lapse"):
        screen.line(Styled("Route    ", "bold"), route)
    if account.shards:
        screen.line(Styled("Shards   ", "bold"), ", then ".join(account.shards))
    for visit in account.visits:
        screen.line()
        _draw_visit(screen, visit)
    if isinstance(decision, Placed):
        _draw_placement(screen, account, decision, asked)
    elif not any(visit.message and visit.message in decision.message for visit in account.visits):
        screen.line(f"  {decision.message}")


def _draw_visit(screen: Screen, visit: Visit) -> None:
    verdict = Styled(visit.error.value, "yellow") if visit.error else Styled("placed", "green")
    details = [f"{plural(visit.attempts, 'attempt')} by {visit.worker}"] if visit.attempts else []
    if visit.resends:
        details.append(f"taken back from a worker {plural(visit.resends, 'time')}")
    screen.line(Styled(f"Shard {visit.shard}: ", "bold"), verdict, f" ({'; '.join(details)})" if details else "")
    if visit.message:
        screen.line(f"  {visit.message}")
    if visit.funnel and visit.funnel[0].left:
        screen.line()
        draw_funnel(screen, visit.funnel)


def _draw_placement(screen: Screen, account: Account, decision: Placed, asked: str) -> None:
    placements = [each for each in decision.placements if each.instance == asked] or decision.placements
    choices = {choice.instance: choice for choice in account.choices}
    for placement in placements[:_CHOICES_SHOWN]:
        if choice := choices.get(placement.instance):
            _draw_choice(screen, choice)
        elif account.operation != "schedule":
            screen.line(f"  {placement.instance} is on {placement.host}.")
        else:
            screen.line(f"  {placement.instance} was on {placement.host} already, by an earlier copy of the request.")
    if hidden := len(placements[_CHOICES_SHOWN:]):
        screen.line(Styled(f"  For the other {hidden:,}, ask by instance or use --format json.", "dim"))


def _draw_choice(screen: Screen, choice: Choice) -> None:
    passed = f"{choice.passed:,} of {plural(choice.hosts, 'host')} passed"
    screen.line(f"  {choice.instance} went to ", Styled(choice.host, "bold"), f"; {passed}.")
    screen.line()
    others = (Candidate(other.host, other.score, ()) for other in choice.runners_up)
    draw_best_hosts(screen, [Candidate(choice.host, choice.score, choice.shares), *others])
