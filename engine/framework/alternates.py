"""Finds the next best hosts after the chosen ones: the alternates for a retry, and the runners-up for the history."""

from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.plan import Selection
from shardsched.model.requests.request import Request

_RUNNERS_UP = 2


def add_alternates(
    nodes: Sequence[Node], request: Request, chosen: Sequence[Selection], ranking: Iterator[int], wanted: int
) -> tuple[Selection, ...]:
    """Give each instance up to `wanted` alternate nodes, on which the caller can retry a failed build.

    An instance's alternates are the best unchosen nodes in the same cell. `ranking` yields indexes into `nodes`, best
    first.
    """
    # If the request has no server group, exclude only the chosen nodes and not their hosts, because all Ironic nodes
    # may be on one host.
    used: set[str | int] = set()
    by_cell: dict[str, tuple[Node, ...]] = {}
    for selection in chosen:
        used.add(selection.node.host if request.group else selection.node.id)
        by_cell[selection.node.cell] = ()
    missing = wanted * len(by_cell)
    while missing and (row := next(ranking, None)) is not None:
        node = nodes[row]
        alternates = by_cell.get(node.cell)
        if alternates is not None and len(alternates) < wanted and not (node.id in used or node.host in used):
            by_cell[node.cell] = (*alternates, node)
            missing -= 1
    return tuple([replace(each, alternates=by_cell[each.node.cell]) for each in chosen])


def find_runners_up(
    nodes: Sequence[Node], chosen_row: int, ranking: Iterator[int], scores: dict[int, float]
) -> list[tuple[str, float]]:
    """Return the host and score of the best nodes after the chosen one.

    `scores` has the score of each row that `ranking` has yielded so far. This function removes the chosen row from it.
    """
    # Finding alternates has usually read enough rows already.
    while len(scores) <= _RUNNERS_UP and next(ranking, None) is not None:
        pass
    scores.pop(chosen_row, None)
    return [(nodes[row].host, score) for row, score in islice(scores.items(), _RUNNERS_UP)]
