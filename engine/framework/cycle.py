"""The scheduling cycle: filter, weigh and pick, once for each instance of a request."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np

from shardsched.engine.filters.guest_numa import NUMATopologyFilter
from shardsched.engine.filters.spread import compared_by
from shardsched.engine.filters.terms import Offered
from shardsched.engine.filters.together import NotGivenUp, first_steps_for
from shardsched.engine.framework.advisors import AdviceFilter, AdvisorResults, require_asked
from shardsched.engine.framework.drivers import DriverRun
from shardsched.engine.framework.filter_chain import FilterChain, Funnel, steps_for
from shardsched.engine.framework.plugins import Filter
from shardsched.engine.framework.pre_filters import pre_filtered
from shardsched.engine.framework.profile import Framework, applying, name_of, run
from shardsched.engine.framework.resize import alternates_first, purpose, set_aside
from shardsched.engine.framework.stopwatch import Stopwatch
from shardsched.engine.numa.fitter import NumaFitter
from shardsched.engine.scoring.ranking import rng_for
from shardsched.engine.scoring.scorer import ScoreBreakdown, Scorer, ScorerCaches
from shardsched.engine.table.columns import Mask, Vector, read_only
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.startup_time import StartupEstimator
from shardsched.model.decision import Candidate, FunnelStep, Refused, ShardTrial, Share
from shardsched.model.errors import Conflict
from shardsched.model.fleet import Node, Plan, Selection
from shardsched.model.history import ScoreDetails
from shardsched.model.plugins import Rules
from shardsched.model.request import Request

_HOSTS_EXPLAINED = 5
_RUNNERS_UP = 2


class _Shape(NamedTuple):
    screen: FilterChain
    scorer: Scorer
    images: tuple[str, ...]
    fitter: NumaFitter


class _Added(NamedTuple):
    """What plugins have said about one request: the pre-filters' steps, and the advisors', which come last."""

    steps: Sequence[Filter] = ()
    advised: Sequence[AdviceFilter] = ()


_NOTHING_ADDED = _Added()


class _Miss(NamedTuple):
    """The instance at `position` found no host, after those before it had taken `picked`."""

    position: int
    funnel: Funnel
    picked: Sequence[Selection]


class NoFit(NamedTuple):
    """Why the instance at `position` found no host. It names no request, so it also serves others of the same shape."""

    shard: str
    position: int
    funnel: tuple[FunnelStep, ...]
    reason: str
    remarks: tuple[str, ...] = ()

    def with_remark(self, remark: str) -> "NoFit":
        return self._replace(remarks=(*self.remarks, remark))

    def to_refusal(self, request: Request) -> Refused:
        if request.change:
            subject = purpose(request, request.change, self.shard)
        else:
            subject = f"no host in shard {self.shard} for {request.instances[self.position]}"
            if len(request.instances) > 1:
                subject += f" (instance {self.position + 1} of {len(request.instances)})"
        message = ". ".join((f"{subject}: {self.reason}", *self.remarks))
        return Refused(shard=self.shard, message=message, funnel=self.funnel)


class Engine:
    """Decides requests for one shard. A plan counts in the table, so later ones see it, until it is withdrawn."""

    def __init__(
        self,
        shard: str,
        hosts: HostTable,
        rules: Rules,
        watch: Stopwatch | None = None,
        framework: Framework | None = None,
    ) -> None:
        self.notes_grounds = False
        self._watch = watch
        self._shard = shard
        self._hosts = hosts
        self.rules = rules
        self.lineup = framework or Framework(rules)
        self._filters, self._weighers = self.lineup.filters, self.lineup.weighers
        self._adds_steps = bool(self.lineup.pre_filters or self.lineup.advisors)
        self._estimator = StartupEstimator(rules.options)
        self._kept = ScorerCaches()
        self._facts_version = hosts.facts_version

    def decide(
        self, request: Request, attempt: int = 0, counsel: AdvisorResults | None = None, *, is_new: bool = True
    ) -> Plan | Refused:
        """Return the result of `search`, with a failure put into words."""
        outcome = self.search(request, attempt, counsel, is_new=is_new and not attempt)
        return outcome if isinstance(outcome, Plan) else outcome.to_refusal(request)

    def search(
        self,
        request: Request,
        attempt: int = 0,
        counsel: AdvisorResults | None = None,
        steps: Sequence[Filter] = (),
        *,
        is_new: bool = False,
    ) -> Plan | NoFit:
        """Choose a host for each instance. Only a plan changes the table.

        `counsel` holds the advisors' answers so far, and `steps` are extra filters. The learned mix counts
        only a request that `is_new`. Raises AdviceNeeded, PluginFailed, or Conflict if it contradicts its group.
        """
        if request.change:
            with set_aside(self._hosts, request.change):
                return self._decide(request, attempt, counsel, steps, is_new=is_new)
        return self._decide(request, attempt, counsel, steps, is_new=is_new)

    def _decide(
        self, request: Request, attempt: int, counsel: AdvisorResults | None, steps: Sequence[Filter], *, is_new: bool
    ) -> Plan | NoFit:
        added = self._added(request, counsel) if self._adds_steps else _NOTHING_ADDED
        if steps:
            added = added._replace(steps=[*added.steps, *steps])
        outcome, _ = self._search(request, attempt, added, is_new=is_new)
        return outcome if isinstance(outcome, Plan) else self._no_fit(request, outcome)

    def withdraw(self, plan: Plan) -> None:
        self._give_back(plan.request, plan.picks)

    def explain(self, request: Request, counsel: AdvisorResults | None = None) -> ShardTrial:
        added = self._added(request, counsel)
        outcome, first_steps = self._search(request, 0, added)
        if isinstance(outcome, _Miss):
            message = self._no_fit(request, outcome).to_refusal(request).message
            return ShardTrial(self._shard, False, message, outcome.funnel.steps, profile=self.rules.profile)
        self.withdraw(outcome)
        screen, scorer = self._shape_of(request)[:2]
        extra = [*added.steps, *self._own_steps(request), *first_steps, *added.advised]
        funnel = screen.funnel(request, extra).steps
        message = f"{funnel[-1].left} of the {funnel[0].left} hosts in shard {self._shard} can take it"
        if driver := self.lineup.driver:
            message += f", and the driver {name_of(driver)} proposes {outcome.picks[0].node.host}"
            return ShardTrial(self._shard, True, message, funnel, profile=self.rules.profile)
        fits = screen.passing(request, extra)
        self._pre_score(request, fits)
        workings, best = ScoreBreakdown(), []
        order = scorer.ranking(request, fits, rng_for(request, self.rules.random_seed, 0), workings, added.advised)
        for row in islice(order, _HOSTS_EXPLAINED):
            shares = tuple(Share(*share) for share in workings.shares(row))
            best.append(Candidate(self._hosts.nodes[row].host, math.fsum(part.share for part in shares), shares))
        return ShardTrial(self._shard, True, message, funnel, tuple(best), workings.tied, self.rules.profile)

    def eligible(self, request: Request) -> Mask:
        """The nodes that pass the filters which read only facts."""
        return self._shape_of(request).screen.eligible

    def passing(self, request: Request, steps: Sequence[Filter] = ()) -> Mask:
        """The nodes that could take one instance now, unless an advisor or a driver objects."""
        return self._shape_of(request).screen.passing(request, [*self._added(request, None).steps, *steps])

    def room(self, request: Request) -> Vector | None:
        """How many instances of the request each node can take, or None if only placing them would tell."""
        if self._adds_steps or self.lineup.driver or self._own_steps(request):
            return None
        return self._shape_of(request).screen.room(request)

    def objections(self, request: Request, node: Node) -> list[str]:
        """The rules that an instance of the request breaks by being on the node, capacity and groups aside."""
        screen, row = self._shape_of(request).screen, self._hosts.row_of(node)
        too_many = self._hosts.instances[row] > screen.instance_limit(row)
        return screen.objections(request, row) + (["max_instances_per_host"] if too_many else [])

    def _added(self, request: Request, counsel: AdvisorResults | None) -> _Added:
        if request.terms and (request.terms.forced or request.terms.rebuild):
            return _NOTHING_ADDED
        if request.change and request.change.shrinks:
            return _NOTHING_ADDED
        return _Added(
            list(pre_filtered(self.lineup.pre_filters, self._hosts, request)),
            [AdviceFilter(advisor, counsel or {}, self._hosts) for advisor in applying(self.lineup.advisors, request)],
        )

    def _no_fit(self, request: Request, miss: _Miss) -> NoFit:
        steps = miss.funnel.steps
        narrowing = [after for before, after in pairwise(steps) if after.left < before.left]
        no_fit = NoFit(self._shard, miss.position, (steps[0], *narrowing), miss.funnel.reason)
        for plugin in applying(self.lineup.post_filters, request):
            refusal = no_fit.to_refusal(request)
            if remark := run(plugin, plugin.post_filter, self._hosts, request, refusal, gives=str | None):
                no_fit = no_fit.with_remark(f"{name_of(plugin)}: {remark}")
        return no_fit

    def _search(
        self, request: Request, attempt: int, added: _Added, *, is_new: bool = False
    ) -> tuple[Plan | _Miss, list[Filter]]:
        """With the outcome come the steps that only its first pick had to pass."""
        if request.group and request.terms:
            self._hosts.include_members(request, request.terms.group_hosts)
        elif request.group and (disagreement := self._hosts.group(request).disagreement(request.group)):
            raise Conflict(disagreement)
        shape = self._shape_of(request)
        if is_new:
            self._hosts.mix.note(shape.fitter.kind)
        dice = rng_for(request, self.rules.random_seed, attempt)
        first_steps = self._first_steps(request, shape.screen)
        outcome = self._pick_all(request, shape, first_steps, added, dice)
        # Under affinity the first pick binds the rest. If a plugin then stops them, another host may still do.
        given_up: list[Node] = []
        narrowed = first_steps
        while first_steps and isinstance(outcome, _Miss) and outcome.picked:
            given_up.append(outcome.picked[0].node)
            narrowed = [*first_steps, NotGivenUp(self.rules, given_up)]
            retry = self._pick_all(request, shape, narrowed, added, rng_for(request, self.rules.random_seed, attempt))
            if isinstance(retry, _Miss) and not retry.picked:
                break
            outcome = retry
        return outcome, narrowed

    def _own_steps(self, request: Request) -> list[Filter]:
        """The steps that read what is no part of the request's shape."""
        offers = request.terms.offers if request.terms else None
        return [] if offers is None else [Offered(self.rules, self._hosts, offers)]

    def _first_steps(self, request: Request, screen: FilterChain) -> list[Filter]:
        if request.terms and (request.terms.forced or request.terms.rebuild):
            return []
        if len(request.instances) == 1:
            return []
        return first_steps_for(self._hosts, request, self.rules, screen.instance_limits)

    def _pick_all(
        self, request: Request, shape: _Shape, first_steps: Sequence[Filter], added: _Added, dice: random.Random
    ) -> Plan | _Miss:
        picks: list[Selection] = []
        grounds: list[ScoreDetails] = []
        plan = None
        own_steps = [*added.steps, *self._own_steps(request)]
        proposals = DriverRun(self.lineup.driver, self._hosts, request) if self.lineup.driver else None
        try:
            for position in range(len(request.instances)):
                extra = own_steps if position else [*own_steps, *first_steps]
                workings = ScoreBreakdown()
                order = self._order(request, shape, extra, added.advised, proposals, dice, workings)
                shortlist = list(islice(order, self.rules.host_subset_size))
                if not shortlist:
                    return _Miss(
                        position, self._dead_end(request, shape.screen, extra, added.advised, proposals), picks
                    )
                row = shortlist.pop(dice.randrange(len(shortlist)) if len(shortlist) > 1 else 0)
                start = self._estimator.start(self._hosts, shape.images, row) if shape.images else None
                pick = Selection(self._hosts.nodes[row], shape.screen.claim_limit(row), start=start)
                picks.append(shape.fitter.fitted(pick, request))
                if self.notes_grounds:
                    grounds.append((len(self._hosts), workings.passed, workings.shares(row), []))
                self._hosts.add(picks[-1].node, request, 1, picks[-1].assignment)
                if start:
                    self._hosts.images.begin(picks[-1].node, start)
            chosen = self._with_alternates(request, shape.fitter.settled(picks), chain(shortlist, order))
            if self.notes_grounds:
                grounds[-1][3].extend(self._runners_up(row, order, workings.drawn))
            compared = compared_by(self._hosts, request) if request.spread else {}
            plan = Plan(request, chosen, tuple(grounds), compared=compared)
            return plan
        finally:
            if plan is None:
                self._give_back(request, picks)

    def _order(
        self,
        request: Request,
        shape: _Shape,
        extra: Sequence[Filter],
        advised: Sequence[AdviceFilter],
        proposals: DriverRun | None,
        dice: random.Random,
        workings: ScoreBreakdown,
    ) -> Iterator[int]:
        if advised:
            extra = [*extra, *advised]
        fits = shape.screen.passing(request, extra)
        workings.passed = int(np.count_nonzero(fits))
        if not workings.passed:
            return iter(())
        if proposals:

            def objection(named: Mask) -> str:
                return shape.screen.objection(request, extra, named)

            return iter(proposals.rows(fits, objection))
        if self.lineup.pre_scores:
            self._pre_score(request, fits)
        order = shape.scorer.ranking(request, fits, dice, workings, advised)
        return alternates_first(self._hosts, request.change, fits, order) if request.change else order

    def _pre_score(self, request: Request, fits: Mask) -> None:
        for plugin in applying(self.lineup.pre_scores, request):
            run(plugin, plugin.pre_score, self._hosts, request, read_only(fits))

    def _dead_end(
        self,
        request: Request,
        screen: FilterChain,
        extra: Sequence[Filter],
        advised: Sequence[AdviceFilter],
        proposals: DriverRun | None,
    ) -> Funnel:
        if advised:
            require_asked(advised, self._hosts, request, screen.passing(request, extra))
        return screen.funnel(request, [*extra, *advised, *([proposals.declining()] if proposals else [])])

    def _runners_up(self, chosen: int, order: Iterator[int], drawn: dict[int, float]) -> list[tuple[str, float]]:
        """Finding alternates has usually drawn enough of the order already."""
        while len(drawn) <= _RUNNERS_UP and next(order, None) is not None:
            pass
        drawn.pop(chosen, None)
        return [(self._hosts.nodes[row].host, drawn[row]) for row in islice(drawn, _RUNNERS_UP)]

    def _with_alternates(
        self, request: Request, picks: Sequence[Selection], runners_up: Iterator[int]
    ) -> tuple[Selection, ...]:
        """Give each pick the last instance's runners-up that are in its cell, and on no host that the request got."""
        # One host may stand for all of a cloud's bare metal, so its other nodes will do unless a group objects.
        place = attrgetter("id" if request.terms and not request.group else "host")
        taken = {place(pick.node) for pick in picks}
        by_cell: dict[str, list[Node]] = {pick.node.cell: [] for pick in picks}
        wanted = self.rules.alternates * len(by_cell)
        while wanted and (row := next(runners_up, None)) is not None:
            node = self._hosts.nodes[row]
            found = by_cell.get(node.cell)
            if found is not None and len(found) < self.rules.alternates and place(node) not in taken:
                found.append(node)
                wanted -= 1
        return tuple([msgspec.structs.replace(pick, alternates=tuple(by_cell[pick.node.cell])) for pick in picks])

    def _give_back(self, request: Request, picks: Sequence[Selection]) -> None:
        for pick in picks:
            self._hosts.add(pick.node, request, -1, pick.assignment)
            if pick.start:
                self._hosts.images.undo(pick.node, pick.start)

    def _shape_of(self, request: Request) -> _Shape:
        if self._facts_version != self._hosts.facts_version:
            self._facts_version = self._hosts.facts_version
            self._kept = ScorerCaches()

        def prepare() -> _Shape:
            steps = steps_for(request, self.rules, self._filters, self._hosts)
            screen = FilterChain(self._hosts, request, steps, self._watch)
            scorer = Scorer(self._hosts, request, self._weighers, self._kept, self._watch)
            limited = any(isinstance(step, NUMATopologyFilter) for step in steps)
            fitter = NumaFitter(self._hosts, request, self.rules.pool_sizes, limited=limited)
            return _Shape(screen, scorer, self._hosts.images.known(request), fitter)

        change = request.change
        waived = (change.shrinks, *change.growth) if change and change.stays else None
        # The funnel follows the order in which the request lists its resources.
        shape: _Shape = self._hosts.shapes.get((self, request.shape, waived, *request.resources), prepare)
        return shape
