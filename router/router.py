"""The router's core: routes each request to its shards and returns the decision."""

import contextlib
import logging
import time
from collections.abc import Sequence

from msgspec.structs import replace

from shardsched.conf.settings import RouterSettings
from shardsched.db.ledger import Ledger
from shardsched.model.decision import (
    Decision,
    Explanation,
    Failed,
    FailedRule,
    InProgress,
    NodeTrial,
    Placed,
    Refused,
    ShardTrial,
)
from shardsched.model.errors import ErrorCode, SchedulerError, quoted, unknown_host_error
from shardsched.model.quotas import applicable_quotas, quota_refusal
from shardsched.model.reports.call_results import all_rows
from shardsched.model.reports.history import HistoryRecord, Operation, ids_of
from shardsched.model.requests.batching import count_that_fits_one_batch
from shardsched.model.requests.request import Request
from shardsched.router.dispatch.dispatcher import MAX_WORKER_CALLS, Dispatcher
from shardsched.router.dispatch.pacing import ReplyPacer
from shardsched.router.dispatch.worker_client import WorkerClient
from shardsched.router.history import HistoryRecorder, log_decisions
from shardsched.router.routing.ordering import decide_in_order
from shardsched.router.routing.routed_request import RoutedRequest, ShardOrder, allows_fallback
from shardsched.router.routing.routes import RouteTable
from shardsched.router.status.metrics import RouterMetrics

LOG = logging.getLogger(__name__)


class Router:
    """Routes requests to shards. It is stateless, so any router can serve any call."""

    def __init__(
        self, settings: RouterSettings, ledger: Ledger, workers: WorkerClient, max_worker_calls: int = MAX_WORKER_CALLS
    ) -> None:
        self.settings = settings
        self._ledger, self._pacer = ledger, ReplyPacer()
        self.routes = RouteTable(settings.routes, ledger)
        self.dispatcher = Dispatcher(settings, workers, ledger, max_worker_calls)
        self.metrics = RouterMetrics(self.dispatcher.in_progress_by_shard)
        count_dropped = self.metrics.history_dropped.inc
        self.recorder = HistoryRecorder(ledger.history, lambda: self.settings.history_size, count_dropped)

    def reconfigure(self, settings: RouterSettings) -> None:
        """Apply new settings. Calls in progress keep their routes and deadlines."""
        self.routes = RouteTable(settings.routes, self._ledger)
        self.settings = self.dispatcher.settings = settings

    def cancel(self, call_tokens: Sequence[str]) -> None:
        """Cancel the calls with these tokens, so that they have no further effect in any router or worker."""
        self._ledger.cancel_calls(call_tokens)
        self.dispatcher.registry.refresh()  # This also rereads which calls are cancelled.

    def schedule(
        self,
        requests: Sequence[Request],
        deadline: float | None = None,
        call_token: str | None = None,
        *,
        resent: bool = False,
    ) -> list[Decision]:
        """Decide the requests in order. `deadline` is on the monotonic clock, and defaults to `[router] timeout`.

        `resent` means that the caller has sent this call before. The earlier call may have placed the requests, so the
        ledger (the database) is checked before any failure is returned, even when the shard is overloaded.
        """
        started = time.monotonic()
        results = self._decide(requests, deadline or started + self.settings.timeout, call_token, resent=resent)
        log_decisions(results)
        self._record(results, time.monotonic() - started)
        return [routed.decision for routed in results if routed.decision]

    def track(self, placeholder: Request, operation: Operation) -> "TrackedRequest":
        return TrackedRequest(self, placeholder, operation)

    def why(self, name: str) -> list[HistoryRecord]:
        """Return the history records of a request or an instance."""
        with contextlib.suppress(SchedulerError):
            self.recorder.flush()
        return self._ledger.why(name)

    def explain(self, request: Request, host: str | None = None) -> Explanation | Failed:
        """Explain how a request would be decided now. With `host`, also list every rule that this host fails."""
        deadline = time.monotonic() + self.settings.timeout
        [order] = self.routes.choose_shards([request])
        if isinstance(order, Failed):
            return order
        trials: list[ShardTrial] = []
        unavailable: list[Failed] = []
        for shard in order.shards:
            trial = self.dispatcher.explain(shard, order.apply_to(request), deadline)
            if isinstance(trial, ShardTrial):
                trials.append(trial)
                if trial.fits:
                    break
            elif allows_fallback(trial):
                unavailable.append(trial)
            else:
                return trial
        if not trials:
            return unavailable[0]
        # `main` is the trial that is explained in full. If the request fits in no shard, that is the first trial.
        main = trials[-1] if trials[-1].fits else trials[0]
        others = [trial for trial in trials if trial is not main]
        others += [ShardTrial(failure.shard or "", False, failure.message) for failure in unavailable]
        others.sort(key=lambda trial: order.shards.index(trial.shard))
        nodes = () if host is None else self._explain_host(request, host, order, main, deadline)
        if isinstance(nodes, Failed):
            return nodes
        main = self._apply_quota(request, main)
        message = main.message + self._describe_previous_result(request)
        result = main.shard, main.fits, message, main.funnel, main.best, main.tied, tuple(others)
        return Explanation(order.route, order.reason, order.shards, *result, main.profile, main.reasons, nodes)

    def close(self) -> None:
        self.dispatcher.close()
        self.recorder.close()

    def _decide(
        self, requests: Sequence[Request], deadline: float, call_token: str | None = None, *, resent: bool = False
    ) -> list[RoutedRequest]:
        orders = zip(requests, self.routes.choose_shards(requests), strict=True)
        results = [RoutedRequest.start(request, _reject_gang_member(request) or order) for request, order in orders]
        self._mark_short_of_quota(results)
        started = time.monotonic()
        decide_in_order(results, self.dispatcher.submit, deadline, call_token)
        if results and all(routed.no_worker_answered for routed in results):
            self._pacer.wait_for_turn(started, deadline)
        uncertain = [it for it in results if it.no_worker_answered or (resent and isinstance(it.decision, Failed))]
        self._verify_failures(uncertain)
        return results

    def _record(self, results: Sequence[RoutedRequest], seconds: float, operation: Operation | None = None) -> None:
        self.metrics.record_decisions(results, seconds)
        self.recorder.record(results, seconds, operation)

    def _mark_short_of_quota(self, requests: Sequence[RoutedRequest]) -> None:
        """Set `short_of_quota` on a project's requests if together they exceed the project's remaining quota.

        Such requests are decided in order even across shards, so that a later one cannot take an earlier one's quota.
        """
        if len(requests) > 1 and (limits := applicable_quotas(self.settings.quotas, (r.request for r in requests))):
            usage = self._ledger.quota_usage(limits)
            for project in limits:
                in_project = [routed for routed in requests if routed.request.project == project]
                if usage.find_excess(routed.request for routed in in_project):
                    for routed in in_project:
                        routed.short_of_quota = True

    def _explain_host(
        self, request: Request, host: str, order: ShardOrder, main: ShardTrial, deadline: float
    ) -> tuple[NodeTrial, ...] | Failed:
        """Try the request on each node of `host`, even if the request's route does not lead to the host's shard.

        If the route or the quota would refuse the request, add that to each node's failed rules.
        """
        if (shard := self._ledger.shards_of_hosts([host]).get(host)) is None:
            raise unknown_host_error(host, (row.name for row in all_rows(self._ledger.hosts)), ())
        trial = self.dispatcher.explain(shard, order.apply_to(request), deadline, host)
        if isinstance(trial, Failed):
            return trial
        if not trial.nodes:
            return Failed(ErrorCode.CONFLICT, f"the host {quoted(host)} has just left the shard {shard}; try again")
        rules, warnings = [], []
        if shard not in order.shards:
            reason = f"it is in the shard {shard}, and the request goes to {', '.join(order.shards)} ({order.reason})"
            rules.append(FailedRule("route", reason))
        elif main.fits and order.shards.index(main.shard) < order.shards.index(shard):
            warnings.append(f"it is in the shard {shard}, and {main.shard} is tried first and can take the request")
        if excess := self._find_quota_excess(request):
            rules.append(FailedRule("quota", excess))
        nodes = [replace(node, rank=None, candidate=None) for node in trial.nodes] if rules else trial.nodes
        return tuple(
            replace(node, failed_rules=(*rules, *node.failed_rules), warnings=(*warnings, *node.warnings))
            for node in nodes
        )

    def _find_quota_excess(self, request: Request) -> str | None:
        return self._ledger.quota_usage(applicable_quotas(self.settings.quotas, [request])).find_excess([request])

    def _apply_quota(self, request: Request, trial: ShardTrial) -> ShardTrial:
        if not (excess := self._find_quota_excess(request)):
            return trial
        refusal = quota_refusal(trial.shard, trial.funnel[0].left if trial.funnel else 0, excess)
        return ShardTrial(trial.shard, False, refusal.message, refusal.funnel, profile=trial.profile)

    def _describe_previous_result(self, request: Request) -> str:
        [previous] = self._ledger.find_previous_results([request])
        if isinstance(previous, Placed):
            return f". But it is already placed, so scheduling it would return {previous.placements[0].host} again"
        if isinstance(previous, InProgress):
            return ". But it already has a provisional claim, so scheduling it would wait for that outcome"
        return f". But scheduling it would be a conflict: {previous.message}" if previous else ""

    def _verify_failures(self, failed: list[RoutedRequest]) -> None:
        """Look for the failed requests in the ledger, in case an earlier call or a crashed worker placed them."""
        while failed:
            count = count_that_fits_one_batch(routed.request for routed in failed)
            try:
                previous_results = self._ledger.find_previous_results([routed.request for routed in failed[:count]])
            except SchedulerError as error:
                LOG.warning("Cannot look up requests %s: %s", ids_of(routed.request for routed in failed), error)
                for routed in failed:
                    # Replace these two error codes, because they would promise the caller that nothing is claimed.
                    if getattr(routed.decision, "error", None) in (ErrorCode.SHARD_UNAVAILABLE, ErrorCode.OVERLOADED):
                        routed.decision = Failed(error.code, f"{error}; repeat the request to learn its outcome")
                return
            for routed, previous in zip(failed[:count], previous_results, strict=True):
                if isinstance(previous, InProgress) and isinstance(failure := routed.decision, Failed):
                    # Use an error code that leaves the outcome open, because the request has a provisional claim.
                    code = failure.error if failure.error is ErrorCode.DEADLINE_EXCEEDED else previous.error
                    routed.decision = Failed(code, f"{failure.message}; {previous.message}", failure.shard)
                else:
                    routed.decision = previous or routed.decision
            failed = failed[count:]


class TrackedRequest:
    """Tracks a request that may be scheduled several times and may still fail afterwards, such as one from Nova.

    `end` records only the last outcome in the metrics and the history. The caller, not the router, logs that outcome.
    If `schedule` is never called, `placeholder` is recorded as the request.
    """

    def __init__(self, router: Router, placeholder: Request, operation: Operation) -> None:
        self.operation = operation
        self._router, self._started = router, time.monotonic()
        self._routed = RoutedRequest(placeholder, ())

    @property
    def request(self) -> Request:
        """The request of the last `schedule`."""
        return self._routed.request

    @property
    def refusals(self) -> Sequence[Refused | Failed]:
        """The replies of the shards that did not place the request in the last `schedule`, in the order tried."""
        return self._routed.refusals

    def schedule(self, request: Request, deadline: float) -> Decision:
        [self._routed] = self._router._decide([request], deadline)
        assert self._routed.decision
        return self._routed.decision

    def fail(self, code: ErrorCode, message: str) -> None:
        """Replace the last decision with a failure that the caller has detected."""
        previous = self._routed.decision
        self._routed.decision = Failed(code, message, previous.shard if previous else None)

    def end(self) -> None:
        self._router._record([self._routed], time.monotonic() - self._started, self.operation)


def _reject_gang_member(request: Request) -> Failed | None:
    """Fail a new gang member, because it cannot be placed alone. Allow a resize or move of a placed member."""
    if request.gang is None or request.change:
        return None
    return Failed(ErrorCode.INVALID_REQUEST, "gang: a gang's members wait for each other, so use `submit`")
