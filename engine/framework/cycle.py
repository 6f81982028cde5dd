"""The scheduling cycle: filter, weigh and select a host, once for each instance of a request."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.engine.columns import Mask, Vector, read_only
from shardsched.engine.framework.advice_results import AdvisorResults
from shardsched.engine.framework.advisors import AdviceRun, Advisors
from shardsched.engine.framework.alternates import add_alternates, find_runners_up
from shardsched.engine.framework.colocation import DomainFitsAll, UntriedDomains
from shardsched.engine.framework.drivers import DriverRun
from shardsched.engine.framework.filter_chain import Funnel
from shardsched.engine.framework.host_advisor import HostAdvisor
from shardsched.engine.framework.no_fit import NoFit
from shardsched.engine.framework.node_trials import build_candidate, build_node_trials
from shardsched.engine.framework.pre_filters import run_pre_filters
from shardsched.engine.framework.prepared_plugins import PreparedPlugins, PreparedPluginsCache
from shardsched.engine.framework.profile import Framework, applicable_plugins, call_plugin, plugin_name
from shardsched.engine.framework.resize import alternates_first, without_current_claim
from shardsched.engine.plugins.base import ALL_FILTER_WAIVERS, Filter, Weigher
from shardsched.engine.plugins.questions import QuestionAdvisor
from shardsched.engine.plugins.stopwatch import Stopwatch
from shardsched.engine.scoring.ranking import rng_for
from shardsched.engine.scoring.scorer import ScoreBreakdown
from shardsched.engine.table.host_table import HostTable
from shardsched.engine.table.startup_time import StartupEstimator
from shardsched.model.decision import Refused, ShardTrial
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.plan import Plan, ScoreDetails, Selection, encode_score_details
from shardsched.model.requests.request import Request

_HOSTS_EXPLAINED = 5


class _ExtraFilters(NamedTuple):
    filters: Sequence[Filter] = ()  # The filters that are specific to one search.
    advisors: Advisors | None = None  # Slow plugins that filter and score nodes. They come after all filters.


_NO_EXTRA_FILTERS = _ExtraFilters()


class _PartialSearch(NamedTuple):
    """A search that found no host for one instance."""

    funnel: Funnel  # The number of hosts left after each filter.
    selections: Sequence[Selection]  # The hosts chosen for the earlier instances.


_Outcome = Plan | _PartialSearch


class Engine:
    """Chooses hosts for one shard and profile. A plan's usage stays in the host table until the plan is withdrawn."""

    def __init__(self, shard: str, hosts: HostTable, framework: Framework, stopwatch: Stopwatch | None = None) -> None:
        self.framework, self.rules = framework, framework.rules
        self.records_scores = False
        self._shard, self._hosts, self._prepared = shard, hosts, PreparedPluginsCache(hosts, framework, stopwatch)
        self._constraints = framework.constraints
        self._estimator = StartupEstimator(self.rules.options)
        self._advisors = [it if isinstance(it, QuestionAdvisor) else HostAdvisor(it) for it in framework.advisors]

    def decide(
        self,
        request: Request,
        attempt: int = 0,
        advice: AdvisorResults | None = None,
        *,
        is_first_decision: bool = True,
    ) -> Plan | Refused:
        """Return what `search` finds, as a plan or a refusal.

        For a retry or a dry run, pass `is_first_decision=False` to keep the request out of the shard's statistics.
        """
        if is_first_decision:
            self.record_request_type(request)
        outcome = self.search(request, attempt, advice)
        return outcome if isinstance(outcome, Plan) else outcome.to_refusal(request)

    def search(
        self, request: Request, attempt: int = 0, advice: AdvisorResults | None = None, filters: Sequence[Filter] = ()
    ) -> Plan | NoFit:
        """Choose a host for each instance. The table changes only if the result is a plan.

        `advice` holds the advisors' answers so far. `filters` run in addition to the profile's filters.
        May raise AdviceNeeded or PluginFailed. Raises Conflict if the request contradicts its server group's policy.
        """
        if request.change:
            with without_current_claim(self._hosts, request.change):
                return self._search(request, attempt, advice, filters)
        return self._search(request, attempt, advice, filters)

    def record_request_type(self, request: Request) -> None:
        """Add a request to the shard's statistics of request types. A retry or a dry run must not be added."""
        self._hosts.request_mix.record(self._prepared.get(request).fitter.request_type)

    def withdraw(self, plan: Plan) -> None:
        self._undo(plan.request, plan.selections)

    def explain(self, request: Request, advice: AdvisorResults | None = None, host: str | None = None) -> ShardTrial:
        """Describe how the request would be decided. With `host`, also list every rule that this host's nodes fail."""
        extra = self._plugin_filters(request, advice)
        if extra.advisors and not request.overrides.is_fit_check:
            extra = extra._replace(advisors=extra.advisors._replace(asks_about_all_nodes=True))
        outcome, first_filters = self._search_domains(request, 0, extra)
        if isinstance(outcome, Plan):
            self.withdraw(outcome)
        prepared, driver = self._prepared.get(request), self.framework.driver
        filters = [*extra.filters, *self._request_filters(request), *first_filters]
        rng = rng_for(request, self.rules.random_seed, 0)
        advice_run = self._start_advice(request, prepared, extra, rng)
        steps = [*filters, *(advice_run.filters() if advice_run else ())]
        breakdown = ScoreBreakdown()
        if isinstance(outcome, _PartialSearch):
            message = self._no_fit(request, outcome).to_refusal(request).message
            trial = ShardTrial(self._shard, False, message, outcome.funnel.steps, profile=self.rules.profile)
        else:
            funnel = prepared.filters.funnel(request, steps).steps
            message = f"{funnel[-1].left} of the {funnel[0].left} hosts in shard {self._shard} can take it"
            if driver:
                message += f", and the driver {plugin_name(driver)} proposes {outcome.selections[0].node.host}"
            ranking = () if driver else self._rank(request, prepared, filters, advice_run, None, rng, breakdown)
            rows = list(islice(ranking, None if host else _HOSTS_EXPLAINED))
            best = tuple(build_candidate(self._hosts, breakdown, row) for row in rows[:_HOSTS_EXPLAINED])
            trial = ShardTrial(self._shard, True, message, funnel, best, breakdown.tied_count, self.rules.profile)
        if host:
            rows = self._hosts.named([host]).nonzero()[0].tolist()
            failed = prepared.filters.failed_rules(request, steps, rows)
            return replace(trial, nodes=tuple(build_node_trials(self._shard, self._hosts, rows, failed, breakdown)))
        # With `is_fit_check`, the caller needs no reasons. If an instance after the first found no host, the reasons
        # cannot be computed: they depend on the earlier instances, which have since been removed from the table.
        if request.overrides.is_fit_check or (not trial.fits and outcome.selections):
            return trial
        return replace(trial, reasons=prepared.filters.removal_reasons(request, steps))

    def eligible_nodes(self, request: Request) -> Mask:
        """Return the nodes that pass the filters which read only host attributes."""
        return self._prepared.get(request).filters.eligible_nodes

    def passing_nodes(self, request: Request, filters: Sequence[Filter] = ()) -> Mask:
        """Return the nodes that could take one instance now, without asking advisors or a driver."""
        extra = [*self._plugin_filters(request, None).filters, *self._request_filters(request), *filters]
        return self._prepared.get(request).filters.passing_nodes(request, extra).copy()

    def colocations(self, request: Request) -> dict[str, str]:
        """Return the topology keys for which all of the request's instances must have the same value.

        Each key maps to the name of the filter that a refusal reports if the instances do not fit together.
        """
        return self._constraints.colocations(self._hosts, request)

    def instance_capacity(self, request: Request) -> Vector | None:
        """Return how many of the request's instances fit on each node, or None if that needs a trial placement."""
        framework = self.framework
        if framework.pre_filters or framework.advisors or framework.driver or self._request_filters(request):
            return None
        return self._prepared.get(request).filters.instance_capacity(request)

    def failed_filters(self, request: Request, node: Node) -> list[str]:
        """Return the filters that the node fails for an instance that is already on it.

        Capacity and server group rules are not checked.
        """
        filters, row = self._prepared.get(request).filters, self._hosts.row_of(node)
        has_too_many_instances = self._hosts.instances[row] > filters.instance_limit(row)
        return filters.failed_attribute_filters(request, row) + (
            ["max_instances_per_host"] if has_too_many_instances else []
        )

    def _search(
        self, request: Request, attempt: int, advice: AdvisorResults | None, filters: Sequence[Filter]
    ) -> Plan | NoFit:
        extra = self._plugin_filters(request, advice)
        if filters:
            extra = extra._replace(filters=[*extra.filters, *filters])
        outcome, _ = self._search_domains(request, attempt, extra)
        return outcome if isinstance(outcome, Plan) else self._no_fit(request, outcome)

    def _plugin_filters(self, request: Request, advice: AdvisorResults | None) -> _ExtraFilters:
        pre_filters = self.framework.pre_filters
        if not (pre_filters or self._advisors):
            return _NO_EXTRA_FILTERS
        skips_filters = request.waivers & ALL_FILTER_WAIVERS  # For example, a forced host skips the filters.
        filters = [] if skips_filters else list(run_pre_filters(pre_filters, self._hosts, request))
        scopes = [(advisor, scope) for advisor in self._advisors if (scope := advisor.advice_scope(request))]
        return _ExtraFilters(filters, Advisors(scopes, advice or AdvisorResults()) if scopes else None)

    def _start_advice(
        self, request: Request, prepared: PreparedPlugins, extra: _ExtraFilters, rng: random.Random
    ) -> AdviceRun | None:
        if extra.advisors is None:
            return None

        def score(fits: Mask, weighers: Sequence[Weigher]) -> Vector:
            self._pre_score(request, fits)
            return prepared.scorer.score(request, fits, ScoreBreakdown(), weighers)[0]

        # A driver plugin replaces the weighers and may choose any host, so the advisors must judge all nodes.
        advisors = extra.advisors._replace(asks_about_all_nodes=True) if self.framework.driver else extra.advisors
        needed = self.rules.host_subset_size + self.rules.max_alternates
        return AdviceRun(advisors, self._hosts, request, needed, score, rng)

    def _request_filters(self, request: Request) -> list[Filter]:
        return self._constraints.request_filters(self._hosts, request, self.rules)

    def _no_fit(self, request: Request, failed: _PartialSearch) -> NoFit:
        steps = failed.funnel.steps
        narrowing = [after for before, after in pairwise(steps) if after.left < before.left]
        no_fit = NoFit(self._shard, len(failed.selections), (steps[0], *narrowing), failed.funnel.reason)
        for plugin in applicable_plugins(self.framework.post_filters, request):
            refusal = no_fit.to_refusal(request)
            if remark := call_plugin(plugin, plugin.post_filter, self._hosts, request, refusal, returns=str | None):
                no_fit = no_fit.with_remark(f"{plugin_name(plugin)}: {remark}")
        return no_fit

    def _search_domains(self, request: Request, attempt: int, extra: _ExtraFilters) -> tuple[_Outcome, list[Filter]]:
        """Choose a host for each instance. Return the outcome and the filters applied only to the first instance.

        Under affinity, the first instance decides the topology domain (such as a host or a rack) for all instances. If
        a later instance does not fit there, another domain is tried.
        """
        self._constraints.prepare(self._hosts, request)
        prepared = self._prepared.get(request)
        if len(request.instances) == 1 or not (colocations := self.colocations(request)):
            return self._select_all(request, attempt, prepared, (), extra), []
        limits = prepared.filters.instance_limits
        first_filters: list[Filter] = [DomainFitsAll(key, name, limits) for key, name in colocations.items()]
        outcome = self._select_all(request, attempt, prepared, first_filters, extra)
        tried: list[Node] = []
        narrowed = first_filters
        while isinstance(outcome, _PartialSearch) and outcome.selections:
            tried.append(outcome.selections[0].node)
            narrowed = [*first_filters, UntriedDomains(colocations, tried)]
            retry = self._select_all(request, attempt, prepared, narrowed, extra)
            if isinstance(retry, _PartialSearch) and not retry.selections:
                break
            outcome = retry
        return outcome, narrowed

    def _select_all(
        self,
        request: Request,
        attempt: int,
        prepared: PreparedPlugins,
        first_filters: Sequence[Filter],
        extra: _ExtraFilters,
    ) -> _Outcome:
        hosts = self._hosts
        rng = rng_for(request, self.rules.random_seed, attempt)
        selections: list[Selection] = []
        scores: list[ScoreDetails] = []
        plan = None
        common_filters = [*extra.filters, *self._request_filters(request)]
        driver = DriverRun(self.framework.driver, hosts, request) if self.framework.driver else None
        advice = self._start_advice(request, prepared, extra, rng)
        try:
            for position in range(len(request.instances)):
                hosts.check_time()
                filters = common_filters if position else [*common_filters, *first_filters]
                breakdown = ScoreBreakdown()
                ranking = self._rank(
                    request, prepared, filters, advice, driver, rng, breakdown, reuses_earlier_choice=not driver
                )
                if not (shortlist := list(islice(ranking, self.rules.host_subset_size))):
                    filters = [*filters, *(advice.filters() if advice else ())]
                    filters += [driver.as_reject_all_filter()] if driver else []
                    return _PartialSearch(prepared.filters.funnel(request, filters), selections)
                row = shortlist.pop(rng.randrange(len(shortlist)) if len(shortlist) > 1 else 0)
                startup = self._estimator.estimate(hosts, prepared.images, row) if prepared.images else None
                selection = Selection(hosts.nodes[row], prepared.filters.claim_limit(row), startup=startup)
                selection = prepared.fitter.assign(selection, request)
                selections.append(selection)
                details: ScoreDetails | None = None
                if self.records_scores:
                    details = len(hosts), breakdown.passed_count, breakdown.weigher_contributions(row), []
                if details := advice.choose(selection.node, details) if advice else details:
                    scores.append(details)
                hosts.add(selection.node, request, 1, selection.assignment)
                if startup:
                    hosts.images.start_pulls(selection.node, startup)
            updated = prepared.fitter.update_shared_cpus(selections)
            if advice and advice.is_per_instance and self.rules.max_alternates and not driver:
                # An advisor's answer depends on the instances placed so far, and an alternate may be used for any
                # instance. So rank again, to have the advisors judge the alternates with all instances placed.
                shortlist, breakdown = [], ScoreBreakdown()
                ranking = self._rank(request, prepared, common_filters, advice, None, rng, breakdown)
            with_alternates = add_alternates(
                hosts.nodes, request, updated, chain(shortlist, ranking), self.rules.max_alternates
            )
            with_alternates = prepared.fitter.allocate_on_alternates(with_alternates, request)
            if advice:
                lacking = (each for each in with_alternates if len(each.alternates) < self.rules.max_alternates)
                advice.ask_for_alternates({each.node.cell for each in lacking})
            if self.records_scores:
                *_, runners_up = scores[-1]  # The next best hosts are recorded only for the last instance.
                runners_up[:] = find_runners_up(hosts.nodes, row, ranking, breakdown.ranked_scores)
            encoded_scores = tuple(map(encode_score_details, scores))
            plan = self._constraints.add_to_plan(hosts, Plan(request, with_alternates, encoded_scores))
            return plan
        finally:
            if plan is None:
                self._undo(request, selections)

    def _rank(
        self,
        request: Request,
        prepared: PreparedPlugins,
        filters: Sequence[Filter],
        advice: AdviceRun | None,
        driver: DriverRun | None,
        rng: random.Random,
        breakdown: ScoreBreakdown,
        *,
        reuses_earlier_choice: bool = False,
    ) -> Iterator[int]:
        """Return the rows that pass the filters and the advisors, best first. Raises AdviceNeeded."""
        # `normalized_over` has the nodes over which scores are normalized. Only advisors make it differ from `fits`.
        fits = normalized_over = prepared.filters.passing_nodes(request, filters)
        weighers: Sequence[Weigher] = ()
        if advice:
            fits, normalized_over, weighers = advice.apply(fits, reuses_earlier_choice=reuses_earlier_choice)
        breakdown.passed_count = prepared.filters.count(normalized_over)
        if not (fits.any() if advice else breakdown.passed_count):
            return iter(())
        if driver:
            filters = [*filters, *(advice.filters() if advice else ())]
            return iter(driver.next_rows(fits, lambda nodes: prepared.filters.failing_filter(request, filters, nodes)))
        if self.framework.pre_scores:
            self._pre_score(request, normalized_over)
        ranking = prepared.scorer.ranking(request, normalized_over, rng, breakdown, weighers, fits if advice else None)
        return alternates_first(self._hosts, request.change, fits, ranking) if request.change else ranking

    def _pre_score(self, request: Request, fits: Mask) -> None:
        for plugin in applicable_plugins(self.framework.pre_scores, request):
            call_plugin(plugin, plugin.pre_score, self._hosts, request, read_only(fits))

    def _undo(self, request: Request, selections: Sequence[Selection]) -> None:
        for selection in selections:
            self._hosts.add(selection.node, request, -1, selection.assignment)
            if selection.startup:
                self._hosts.images.cancel_pulls(selection.node, selection.startup)
