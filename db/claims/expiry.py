"""Deletes every kind of claim that was not confirmed in time. `db.claim_states` describes the life cycle."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Final

import sqlalchemy as sa

from shardsched.db.claim_states import ClaimState
from shardsched.db.claims import confirm, provisional, records, status
from shardsched.db.claims.records import Claim
from shardsched.db.claims.status import ClaimOnHost
from shardsched.db.documents import decode_note
from shardsched.db.history import HistoryEntry
from shardsched.db.schema import claims, holders
from shardsched.db.sql.database import Database, chunks
from shardsched.db.sql.dialects import Now, read_clock
from shardsched.model.limits import INSTANCES_PER_REQUEST

_MAX_ROWS: Final = 1000
_EXPIRING_STATES = [state.value for state in (ClaimState.HELD, ClaimState.LEASED, ClaimState.TARGET)]
_IS_EXPIRED = claims.c.state.in_(_EXPIRING_STATES) & (claims.c.expires_at < Now())
_EXPIRED_INSTANCES = sa.select(claims.c.instance).where(_IS_EXPIRED).limit(_MAX_ROWS)
# A claim is provisional until its permit and bind plugins succeed. One request's provisional claims share a token,
# which is their `holder`, and they expire with that token. See `db.claims.provisional`.
_EXPIRED_TOKENS = sa.select(holders.c.token).where(holders.c.expires_at <= Now()).limit(_MAX_ROWS)


def sweep(database: Database, *, nova_mode: bool) -> Iterator[list[HistoryEntry]]:
    """Delete the expired claims of all shards. For each transaction, yield history entries about what expired."""

    def find_expired(connection: sa.Connection) -> tuple[Sequence[str], Sequence[str]]:
        tokens = connection.scalars(_EXPIRED_TOKENS).all()
        # In Nova mode, only provisional claims expire here. The service that syncs with Nova ends all other claims.
        instances = () if nova_mode else connection.scalars(_EXPIRED_INSTANCES).all()
        return tokens, instances

    while any(expired := database.read(find_expired)):
        entries, any_deleted = database.write(lambda connection: _expire(connection, *expired, nova_mode=nova_mode))
        yield entries
        may_have_more_expired = max(map(len, expired)) >= _MAX_ROWS
        if not (any_deleted and may_have_more_expired):
            return


def _expire(
    connection: sa.Connection, tokens: Sequence[str], instances: Sequence[str], *, nova_mode: bool
) -> tuple[list[HistoryEntry], bool]:
    """Delete the tokens' and instances' expired claims. Return history entries, and whether anything was deleted."""
    expired_tokens = provisional.delete_expired(connection, tokens)
    entries: list[HistoryEntry] = []
    any_deleted = bool(expired_tokens)
    all_instances = sorted({*instances, *chain.from_iterable(expired_tokens.values())})
    for names in chunks(all_instances, INSTANCES_PER_REQUEST):
        nodes, stored_claims = records.lock_following_moves(connection, names)
        now = read_clock(connection)
        removed = {claim for claim in stored_claims if claim.holder in expired_tokens}
        rewritten: list[Claim] = []
        remaining = [] if nova_mode else [claim for claim in stored_claims if claim not in removed]
        removed.update(claim for claim in remaining if claim.state == ClaimState.HELD and claim.is_expired(now))
        # `main` is the claim on the instance's current host, and `target` the claim on the destination of its move.
        for name, (main, target, *_) in status.of_claims(connection, remaining, operation_id="").items():
            if main and main.claim.is_expired(now):
                # The instance's lease has expired, which also ends its move.
                removed.update(on_host.claim for on_host in (main, target) if on_host)
                entries.append(_history_entry(main.claim.request_id, name, main, now))
            elif main and target and target.claim.is_expired(now):
                # Only the move has expired, so the instance stays on its current host.
                removed.update((main.claim, target.claim))
                rewritten.append(confirm.with_move_outcome(main.claim, main.claim, operation_id="", outcome="lapsed"))
                entries.append(_history_entry(decode_note(main.claim.note).move_id, name, target, now))
        records.log_changes(connection, nodes, records.replace(connection, nodes, removed, rewritten))
        any_deleted = any_deleted or bool(removed)
    return entries, any_deleted


def _history_entry(request_id: str, instance: str, expired: ClaimOnHost, now: float) -> HistoryEntry:
    return confirm.history_entry("lapse", request_id, instance, expired.claim, confirm.expiry_failure(expired), now)
