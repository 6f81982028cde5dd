"""One attempt to place a batch of queue entries on the hosts that workers propose.

Each entry gets its claims, or is refused, or nominates capacity (has capacity set aside while the entry waits). A claim
is "provisional" until the permit and bind plugins have accepted it.
"""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from shardsched.conf.settings import RouterSettings
from shardsched.db.claims.insert import AlreadyAnswered
from shardsched.db.ledger import Ledger
from shardsched.db.queue.nominations import Nomination
from shardsched.db.queue.place import PlacementResult, ProposedPlacement
from shardsched.model.decision import Failed, InProgress, Placed, Refused
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.hosts.plan import Plan, ProvisionalToken
from shardsched.model.queue.proposals import NominatedCapacity, Proposal, ProposeRequest, RequeueOn, SchedulingUnit
from shardsched.model.queue.tickets import Ticket
from shardsched.model.quotas import applicable_quotas
from shardsched.router.queue.entry import AttemptFailure, QueueEntry
from shardsched.router.queue.proposal_client import ProposalClient

_MAX_LOST_RACES = 20
_MAX_REPEATED_REFUSALS_STORED = 100

_Placements = dict[QueueEntry, ProposedPlacement]
_Rights = Mapping[QueueEntry, "NominationRights"]


class NominationRights(NamedTuple):
    """Which nominated capacity an entry may use in one attempt, and whether it may nominate some itself."""

    usable_nominations: tuple[int, ...] = ()  # The numbers of the tickets whose nominated capacity the entry may use.
    own_nominations: Sequence[NominatedCapacity] = ()  # The capacity that is nominated for the entry itself.
    # The entry may nominate hosts for this long while it waits for their instances to leave. If 0, it may not do so.
    nomination_seconds: float = 0.0
    victims_have_left: bool = False  # True if the entry has preempted, and has no victim left to wait for.

    @property
    def awaits_victims(self) -> bool:
        return not self.victims_have_left and any(capacity.preempts for capacity in self.own_nominations)


@dataclass
class AttemptResult:
    """The outcome for `entries`. An entry that is not in `placed`, `no_longer_waiting` or `refused` is tried again."""

    entries: list[QueueEntry]
    placed: dict[QueueEntry, tuple[ProposedPlacement, list[Ticket]]] = field(default_factory=dict)
    no_longer_waiting: set[QueueEntry] = field(default_factory=set)
    refused: dict[QueueEntry, AttemptFailure] = field(default_factory=dict)
    # The sequence number of the changelog entry that this attempt wrote, by shard.
    own_log_entries: dict[str, int] = field(default_factory=dict)
    # The most that any one node still has free, by shard and resource class.
    most_free: dict[str, dict[str, float]] = field(default_factory=dict)
    workers: dict[str, str] = field(default_factory=dict)  # The name of the worker that was asked, by shard.
    changed_nominations: bool = False
    has_crashed: bool = False


class Attempt:
    """Runs on a separate thread. No other thread uses the entries' `current_attempt` until the attempt ends."""

    def __init__(
        self,
        rights: _Rights,
        # Each of these entries is tried on behalf of other entries, which differ from it only in their labels.
        representatives: Set[QueueEntry],
        ledger: Ledger,
        client: ProposalClient,
        settings: RouterSettings,
        database_now: float,
    ) -> None:
        self._representatives = representatives
        self._rights, self._ledger, self._client, self._settings = rights, ledger, client, settings
        self._queue, self._deadline = ledger.queue, database_now + settings.timeout
        self._requests = [request for entry in rights for request in entry.waiter.requests]
        self._quotas = applicable_quotas(settings.quotas, self._requests)
        self._result = AttemptResult(list(rights))
        self._proposals: dict[QueueEntry, dict[str, Proposal | None]] = {}

    def refuse(self, failures: Mapping[QueueEntry, AttemptFailure]) -> AttemptResult:
        """Record failures that are already known, without asking any shard."""
        self._result.refused |= {entry: failures[entry] for entry in self._unplaced_entries()}
        self._store_refusals(self._result)
        return self._result

    def run(self, shards: Set[str], report_early: Callable[[AttemptResult], None], check_only: bool) -> AttemptResult:
        """Run the attempt. With `check_only`, find the entries that cannot fit and claim nothing.

        If some entries must wait for permit and bind plugins, `report_early` first gets the other entries' result.
        """
        result = self._result
        try:
            self._request_proposals(self._unplaced_entries(), shards, check_only=check_only)
            provisional = self._refuse_infeasible() if check_only else self._apply_proposals()
            self._store_refusals(result)
            if provisional:
                result.entries = [entry for entry in result.entries if entry not in provisional]
                report_early(result)
                result = self._bind(provisional)
            return result
        finally:
            self._finish_bindings({**self._result.placed, **result.placed})

    def _unplaced_entries(self) -> list[QueueEntry]:
        """Return the entries that still need hosts. End the tickets of entries that were placed in some other way."""
        entries, result = list(self._rights), self._result
        previous_results = iter(self._ledger.find_previous_results(self._requests))
        answers: dict[int, Placed | Failed] = {}
        for entry in entries:
            for row in entry.rows.values():
                if isinstance(answer := next(previous_results), InProgress):
                    result.refused[entry] = AttemptFailure(Failed(answer.error, answer.message), RequeueOn.BACKOFF)
                elif answer:
                    split_gang = Failed(ErrorCode.CONFLICT, f"{quoted(row.request.id)} was adopted without its gang")
                    answers[row.number] = split_gang if row.request.gang and isinstance(answer, Placed) else answer
                    result.no_longer_waiting.add(entry)
        self._queue.end_tickets(answers, self._settings.queue.gang_timeout)
        return [entry for entry in entries if entry not in result.no_longer_waiting and entry not in result.refused]

    def _request_proposals(self, entries: Sequence[QueueEntry], shards: Set[str], *, check_only: bool) -> None:
        self._proposals = {entry: {} for entry in entries}
        for shard in sorted(shards):
            # A gang's members may go to several shards. If one shard returns no plans, the later shards are not asked.
            if viable_entries := [entry for entry in entries if _all_have_plans(self._proposals[entry].values())]:
                units = tuple(self._build_unit(entry, shard, check_only=check_only) for entry in viable_entries)
                message = ProposeRequest(units, self._settings.timeout, self._settings.history_size > 0, check_only)
                response = self._client.propose(shard, message)
                for entry, proposal in zip(viable_entries, response.proposals, strict=True):
                    self._proposals[entry][shard] = proposal
                if len(shards) == 1 and not check_only:
                    self._result.most_free[shard] = response.most_free
        self._result.workers = self._client.worker_names()

    def _build_unit(self, entry: QueueEntry, shard: str, *, check_only: bool) -> SchedulingUnit:
        progress, rights = entry.current_attempt, self._rights[entry]
        may_make_room = progress.may_make_room and not check_only and not rights.awaits_victims
        victims = (victim.request for each in self._proposals[entry].values() if each for victim in each.victims)
        own_victims = (victim for victim in victims if victim.project == entry.waiter.project)
        is_new = not entry.was_tried_before and shard not in entry.asked_shards
        entry.asked_shards.add(shard)
        return SchedulingUnit(
            progress.requests_in(shard),
            entry.ticket_numbers,
            entry.waiter.priority,
            other_shard_plans=tuple(plan for each in self._proposals[entry].values() if each for plan in each.plans),
            usable_nominations=rights.usable_nominations,
            may_preempt=may_make_room,
            may_nominate=may_make_room and rights.nomination_seconds > 0,
            is_new=is_new,
            quota_shortfall=progress.quota_shortfall and progress.quota_shortfall.adjusted(removed=own_victims),
            has_later_shards=shard != max(progress.shards),
            represents_others=entry in self._representatives and not check_only,
        )

    def _refuse_infeasible(self) -> _Placements:
        """Refuse the entries that cannot fit. Nothing is claimed, so there are no provisional placements to return."""
        for entry, proposals in self._proposals.items():
            refusals = [proposal for proposal in proposals.values() if proposal and proposal.refusal]
            may_nominate = self._rights[entry].nomination_seconds > 0
            if refusals and not any(each.could_preempt or (each.could_nominate and may_nominate) for each in refusals):
                self._handle_refusal(entry)
            else:
                entry.current_attempt.passed_fit_check = True
        return {}

    def _apply_proposals(self) -> _Placements:
        """Claim, nominate or refuse each entry. Return the entries whose claims are provisional."""
        # An entry that any shard has postponed is left for the next attempt.
        complete = {entry: by_shard for entry, by_shard in self._proposals.items() if all(by_shard.values())}
        answered = {entry: {shard: each for shard, each in complete[entry].items() if each} for entry in complete}
        planned = {entry: proposals for entry, proposals in answered.items() if _all_have_plans(proposals.values())}
        fitting = [entry for entry in planned if not any(each.refusal for each in planned[entry].values())]
        placements = {entry: self._build_placement(entry, planned[entry]) for entry in fitting}
        provisional, all_succeeded = self._claim(placements)
        if all_succeeded and all(self._nominate(entry, planned[entry]) for entry in planned if entry not in placements):
            for entry in answered:
                if entry not in planned:
                    self._handle_refusal(entry)
        else:
            # A plan lost its race. `most_free` and the refusals may assume that the plan was placed, so use neither.
            self._result.most_free.clear()
        return provisional

    def _build_placement(self, entry: QueueEntry, proposals: Mapping[str, Proposal]) -> ProposedPlacement:
        def with_token_if_needed(plan: Plan) -> Plan:
            if not any(proposal.must_bind for proposal in proposals.values()):
                return plan
            token = ProvisionalToken(secrets.token_hex(16), plan.request.instances, self._deadline)
            return replace(plan, provisional_token=token)

        plans = {
            entry.rows[plan.request.id].number: (shard, with_token_if_needed(plan))
            for shard, proposal in proposals.items()
            for plan in proposal.plans
        }
        return ProposedPlacement(plans, self._rights[entry].usable_nominations)

    def _claim(self, placements: _Placements) -> tuple[_Placements, bool]:
        """Claim the placements. Return the provisional placements, and whether every claim succeeded."""
        by_number = {entry.number: placement for entry, placement in placements.items()}
        try:
            outcome = self._queue.place(by_number, self._quotas, self._deadline)
        except AlreadyAnswered:  # Another call claimed one of the instances first, so this one claimed nothing.
            outcome = PlacementResult({}, set(), {})
        self._result.own_log_entries = outcome.own_log_entries
        self._result.changed_nominations |= any(placement.usable_nominations for placement in placements.values())
        claimed = {entry: placement for entry, placement in placements.items() if entry.number in outcome.placed}
        provisional = {entry: placement for entry, placement in claimed.items() if placement.provisional_tokens}
        others = {entry: placement for entry, placement in placements.items() if entry not in provisional}
        self._record_placements(outcome, others, self._result)
        return provisional, len(outcome.placed) == len(placements)

    def _record_placements(self, outcome: PlacementResult, placements: _Placements, result: AttemptResult) -> None:
        for entry, placement in placements.items():
            if entry.number in outcome.placed:
                result.placed[entry] = placement, outcome.placed[entry.number]
            elif entry.number in outcome.no_longer_waiting:
                result.no_longer_waiting.add(entry)
            else:
                self._record_lost_race(entry, result)

    def _record_lost_race(self, entry: QueueEntry, result: AttemptResult) -> None:
        entry.current_attempt.lost_races += 1
        if entry.current_attempt.lost_races >= _MAX_LOST_RACES:
            message = f"{_MAX_LOST_RACES} plans in a row lost a race, because other requests took the capacity first"
            result.refused[entry] = AttemptFailure(Failed(ErrorCode.CONFLICT, message), RequeueOn.BACKOFF)

    def _nominate(self, entry: QueueEntry, proposals: Mapping[str, Proposal]) -> bool:
        """Set the proposed capacity aside for the entry. Return False if the nomination lost a race."""
        rights = self._rights[entry]
        victims = {victim.instance: victim for proposal in proposals.values() for victim in proposal.victims}
        # These plans preempt nothing. They wait for the instances on their nodes to leave.
        waiting_plans = [
            plan for each in proposals.values() if each.refusal and not each.victims for plan in each.plans
        ]
        nomination = Nomination(
            {entry.rows[plan.request.id].number: plan for proposal in proposals.values() for plan in proposal.plans},
            list(victims.values()),
            [node_id for proposal in proposals.values() for node_id in proposal.whole_nodes],
            [selection.node.id for plan in waiting_plans for selection in plan.selections],
            rights.usable_nominations,
            self._settings.queue.preemption_hold if victims else rights.nomination_seconds,
        )
        if not self._queue.nominate(nomination, self._quotas):
            self._record_lost_race(entry, self._result)
            return False
        for shard, proposal in proposals.items():
            if proposal.refusal:
                entry.current_attempt.record_refusal(shard, proposal)
        self._result.refused[entry] = entry.current_attempt.to_failure()._replace(applies_to_identical_requests=False)
        self._result.changed_nominations = True
        return True

    def _handle_refusal(self, entry: QueueEntry) -> None:
        shard, proposal = next((s, each) for s, each in self._proposals[entry].items() if each and not each.plans)
        if proposal.has_stale_nomination:
            self._release_nominations(entry)
        if not entry.current_attempt.fall_back(shard, proposal):
            self._result.refused[entry] = failure = entry.current_attempt.to_failure()
            rights = self._rights[entry]
            # If the entry was allowed to nominate again but found no hosts, its old nominations are of no use.
            could_renominate = rights.nomination_seconds or rights.victims_have_left
            if rights.own_nominations and could_renominate and failure.requeue_on is not RequeueOn.BACKOFF:
                self._release_nominations(entry)

    def _release_nominations(self, entry: QueueEntry) -> None:
        self._queue.release_nominations(entry.ticket_numbers)
        self._result.changed_nominations = True

    def _store_refusals(self, result: AttemptResult) -> None:
        to_store: dict[QueueEntry, Refused | Failed] = {}
        for entry, failure in result.refused.items():
            # An entry that lacks quota loses its nominations, unless its victims may still free the quota.
            rights = self._rights[entry]
            lacks_quota = failure.requeue_on is RequeueOn.RELEASE  # Only quota refusals use RELEASE.
            victims_may_free_quota = rights.awaits_victims and failure.could_preempt
            if lacks_quota and rights.own_nominations and not victims_may_free_quota:
                self._release_nominations(entry)
            # Limit the writes of repeated refusals, because thousands of entries may be refused without a worker call.
            is_repeat = failure.used_no_worker and getattr(entry.last_decision, "error", None) == failure.decision.error
            if not is_repeat or len(to_store) < _MAX_REPEATED_REFUSALS_STORED:
                to_store[entry] = failure.decision
        by_ticket = {number: decision for entry, decision in to_store.items() for number in entry.ticket_numbers}
        ended_tickets = self._queue.record_refusals(by_ticket)
        for entry, decision in to_store.items():
            entry.last_decision = decision
            if not ended_tickets.isdisjoint(entry.ticket_numbers):
                result.no_longer_waiting.add(entry)

    def _bind(self, provisional: _Placements) -> AttemptResult:
        result = AttemptResult(list(provisional), workers=self._result.workers)
        provisional_tokens = [token for placement in provisional.values() for token in placement.provisional_tokens]
        tokens_by_entry = {entry: self._binding_tokens(entry) for entry in provisional}
        try:
            shard_by_token = {token: shard for tokens in tokens_by_entry.values() for token, shard in tokens.items()}
            failures = self._client.bind(shard_by_token, provisional_tokens)
            bound: _Placements = {}
            for entry, tokens in tokens_by_entry.items():
                failure = next((failures[token] for token in tokens if token in failures), None)
                if failure is None:
                    bound[entry] = provisional[entry]
                elif not entry.current_attempt.fall_back(failure.shard or "", Proposal(refusal=failure)):
                    result.refused[entry] = entry.current_attempt.to_failure()
            outcome = self._queue.confirm({entry.number: placement for entry, placement in bound.items()})
            self._record_placements(outcome, bound, result)
        finally:
            # This runs the plugins' `unreserve`. It must end before the claims are dropped and another attempt starts.
            self._finish_bindings({**self._result.placed, **result.placed})
            unplaced = provisional.keys() - result.placed.keys()
            if dropped := [token for entry in unplaced for token in provisional[entry].provisional_tokens]:
                self._ledger.provisional.drop(dropped)
        self._store_refusals(result)
        return result

    def _binding_tokens(self, entry: QueueEntry) -> dict[str, str]:
        """Return the shard of each of the entry's binding tokens.

        A binding token identifies a plan to the worker that proposed it. A provisional token identifies claims instead.
        """
        proposals = self._proposals[entry]
        return {token: shard for shard, proposal in proposals.items() if proposal for token in proposal.binding_tokens}

    def _finish_bindings(self, placed: Mapping[QueueEntry, object]) -> None:
        outcomes: dict[str, dict[str, bool]] = {}
        for entry in self._proposals:
            for token, shard in self._binding_tokens(entry).items():
                outcomes.setdefault(shard, {})[token] = entry in placed
        self._proposals = {}
        self._client.finish(outcomes)


def _all_have_plans(proposals: Iterable[Proposal | None]) -> bool:
    return all(proposal and proposal.plans for proposal in proposals)
