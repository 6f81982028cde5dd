"""The steps by which the first release writes a ledger with every kind of row."""

import json

from compatibility import ledger_contents as contents
from compatibility.installations import FOLDER
from harness.deployments import wait_until


def run_old_script(cli, name, *arguments):
    """Run one of the scripts that use the first release's private modules, and return the JSON that it prints."""
    return cli.installation.run_python(FOLDER / "old_scripts" / name, cli.config_file, cli.config_dir, *arguments)


def write_ledger(cli):
    """Fill an empty database, and return what `finish_ledger.py` reports about the rows that it added."""
    cli("db sync")
    cli("inventory load", documents=[contents.INVENTORY])
    run_old_script(cli, "register_router.py")
    cli("schedule", documents=[*contents.SCHEDULED, contents.RELEASED, contents.EXPIRING_LEASE])
    cli("move", "move-expired", "--host", "destination", "--lease", "1")
    cli("schedule", documents=contents.REFUSED, status=1)
    cli("adopt", documents=contents.ADOPTED)
    cli("release", "released")
    for change in contents.CHANGES:
        cli(*change)
    _fill_queue(cli)

    def have_short_leases_expired():
        expiring = {row["instance"] for row in cli("allocations") if row["expires_at"]}
        return not expiring & {"lease-expired", "move-expired"}

    wait_until(have_short_leases_expired, "the short leases to expire")
    requests = {"bound": contents.BOUND, "interrupted": contents.INTERRUPTED}
    return run_old_script(cli, "finish_ledger.py", json.dumps(requests))


def _fill_queue(cli):
    def run_queue_and_get(ticket_id):
        # With no broker, every command that may change the ledger runs the queue before it exits.
        cli("release", "no-such-instance")
        return cli("outcome", ticket_id, status=1)[0]

    cli("submit", documents=[*contents.PLACED_TICKETS, contents.FAILED_TICKET])
    cli("schedule", documents=[contents.RIVAL])

    # The first preemption is withdrawn, and the second expires.
    cli("submit", documents=[contents.CANCELLED_TICKET])
    cli("cancel", "cancelled")
    cli.override("[queue]\ngang_timeout = 0.01\npreemption_hold = 0.01\n")
    # The exit status is 3 if the gang times out before the command ends.
    cli("submit", documents=[contents.TIMED_OUT_TICKET, contents.CANCELLED_TICKET | {"id": "req-expired"}], status=3)
    wait_until(lambda: run_queue_and_get("timed-out")["status"] == "timed_out", "the gang to time out")
    wait_until(lambda: not run_queue_and_get("cancelled")["held"], "the preemption to expire")
    cli("cancel", "cancelled")

    cli.override("[queue]\nreserve_after = 0.001\n")
    cli("submit", documents=[contents.RESERVING_TICKET])
    wait_until(lambda: run_queue_and_get("reserving")["held"], "capacity to be reserved")

    cli.override("")
    cli("submit", documents=[contents.PREEMPTING_TICKET, *contents.WAITING_TICKETS, contents.GATHERING_TICKET])
    cli("release", "victim-2")
