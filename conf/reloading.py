"""Decides which reloaded settings a running service can apply, and which require a restart."""

from dataclasses import replace

from shardsched.conf.settings import Settings

# The fields of Settings that a reload cannot change, each with its description for the operator.
_REQUIRES_RESTART = {
    "host": "[DEFAULT] host",
    "transport_url": "[DEFAULT] transport_url",
    "database": "The ledger's database",
    "status_listen": "[status] listen",
    "nova": "A nova.conf option other than those for filters and weighers",
}


def merge_reloaded(running: Settings, reloaded: Settings) -> tuple[Settings, list[str]]:
    """Return `running` updated with the reloadable settings, and a list of the changes that need a restart."""
    changes = [label for name, label in _REQUIRES_RESTART.items() if getattr(running, name) != getattr(reloaded, name)]
    if running.router.topic != reloaded.router.topic:
        changes.append("[router] topic")
    return replace(running, router=replace(reloaded.router, topic=running.router.topic), rules=reloaded.rules), changes
