"""The `audit` command, which checks the ledger (shardsched's database) and, in Nova mode, Placement's allocations."""

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shardsched.cli.configuration import load_configuration
from shardsched.cli.server_names import read_server_names
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, Styled, TableCell, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger
from shardsched.conf.settings import Settings
from shardsched.db.reporting.audit import Finding
from shardsched.model.errors import SchedulerError
from shardsched.shards import audit as ledger_audit

if TYPE_CHECKING:
    from shardsched.adapters.nova.audit.allocations import AllocationAudit

# In a finding of these checks, the `subject` is an instance.
_CHECKS_OF_INSTANCES = ("orphan", "move")
_COLOURS = {"fault": "red", "notice": "yellow"}


def audit(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with Progress("Auditing"), open_ledger(settings) as ledger:
        report = ledger_audit.audit(ledger, settings.rules, settings.router)
    findings = _with_server_names(settings, report.findings)
    placement_audit, placement_error = None, None
    if settings.nova:
        from shardsched.adapters.nova.audit.allocations import audit_allocations

        try:
            with Progress("Comparing Nova with Placement"):
                placement_audit = audit_allocations(settings.nova)
            findings += placement_audit.findings
        except SchedulerError as error:
            # The ledger's audit needs none of Nova's databases, so its findings and exit status are still valid.
            placement_error = str(error)
            messages.warn(
                f"Nova's servers were not compared with Placement, so leaked allocations may be missed: {error}"
            )
    findings.sort(key=lambda finding: (finding.level, finding.check, finding.subject))
    report = replace(report, findings=tuple(findings))
    if args.format == "json":
        totals: dict[str, object] = {"faults": report.faults, "notices": len(findings) - report.faults}
        totals |= {"hosts": report.hosts, "instances": report.instances}
        if settings.nova:
            servers, in_flight = (placement_audit.servers, placement_audit.in_flight) if placement_audit else (0, 0)
            totals |= {"servers": servers, "in_flight": in_flight, "placement_error": placement_error}
        print_json([{**totals, "findings": findings}])
    else:
        _draw_report(report, placement_audit, is_ledger_only=placement_error is not None)
    return Exit.REFUSED if report.faults else Exit.DONE


def _with_server_names(settings: Settings, findings: Sequence[Finding]) -> list[Finding]:
    """Add the Nova server's name to each finding about a server, both as a field and in the message."""
    instances = (finding.subject for finding in findings if finding.check in _CHECKS_OF_INSTANCES)
    names = read_server_names(settings, instances)

    def with_name(finding: Finding) -> Finding:
        message = finding.message.replace(finding.subject, names.label(finding.subject), 1)
        return replace(finding, name=names.get(finding.subject), message=message)

    return list(map(with_name, findings))


def _draw_report(
    report: ledger_audit.AuditReport, placement_audit: "AllocationAudit | None", *, is_ledger_only: bool
) -> None:
    screen = Screen()
    rows: list[list[TableCell]] = []
    for finding in report.findings:
        rows.append([Styled(finding.level, _COLOURS[finding.level]), finding.check, finding.message])
        rows += (["", "", f"  {command}"] for command in finding.commands)
    if rows:
        screen.table(["LEVEL", "CHECK", "FINDING"], rows)
    if placement_audit:
        busy_count = placement_audit.in_flight
        skipped = f", and skipped {busy_count:,} with an operation in progress" if busy_count else ""
        screen.line(f"Compared {plural(placement_audit.servers, 'server')} with Placement{skipped}.")
    scope = f"{plural(report.instances, 'instance')} on {plural(report.hosts, 'host')}"
    notices = len(report.findings) - report.faults
    summary = f"Audited {scope}: {plural(report.faults, 'fault')}, {plural(notices, 'notice')}."
    screen.line(summary, Styled(" Placement was not checked for leaks.", "yellow") if is_ledger_only else "")
