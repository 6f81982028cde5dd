"""Which settings a running service can take on, and which need a restart."""

from dataclasses import replace

from shardsched.conf.settings import Settings

_NEEDS_RESTART = {
    "host": "[DEFAULT] host",
    "transport_url": "[DEFAULT] transport_url",
    "database": "The ledger's database",
    "status_listen": "[status] listen",
    "nova": "What nova.conf says beyond filters and weighers",
}


def carry_over(running: Settings, fresh: Settings) -> tuple[Settings, list[str]]:
    """The fresh routes, bounds and rules with everything else as it is, and the changes that were passed over."""
    kept = [what for name, what in _NEEDS_RESTART.items() if getattr(running, name) != getattr(fresh, name)]
    if running.router.topic != fresh.router.topic:
        kept.append("[router] topic")
    return replace(running, router=replace(fresh.router, topic=running.router.topic), rules=fresh.rules), kept
