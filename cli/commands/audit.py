"""The `audit` command, which checks the ledger and, in Nova mode, the allocations in Placement."""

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
from shardsched.model.errors import Unreachable
from shardsched.shards import audit as ledger_audit

if TYPE_CHECKING:
    from shardsched.adapters.nova.audit.allocations import AllocationAudit

_CHECKS_OF_INSTANCES = ("orphan", "move")
_COLOURS = {"fault": "red", "notice": "yellow"}


def audit(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with Progress("Auditing"), open_ledger(settings) as ledger:
        report = ledger_audit.audit(ledger, settings.rules, settings.router)
    findings = _with_names(settings, report.findings)
    of_placement, error = None, None
    if settings.nova:
        from shardsched.adapters.nova.audit.allocations import audit_allocations

        try:
            with Progress("Comparing Nova with Placement"):
                of_placement = audit_allocations(settings.nova)
            findings += of_placement.findings
        except Unreachable as cause:
            error = f"Nova's servers were not compared with Placement: {cause}"
    findings.sort(key=lambda finding: (finding.level, finding.check, finding.subject))
    report = replace(report, findings=tuple(findings))
    if args.format == "json":
        totals = {"faults": report.faults, "notices": len(findings) - report.faults}
        totals |= {"hosts": report.hosts, "instances": report.instances}
        if of_placement:
            totals |= {"servers": of_placement.servers, "in_flight": of_placement.in_flight}
        print_json([{**totals, "findings": findings}])
    else:
        _draw_report(report, of_placement)
    if error:
        messages.error(error)
        return Exit.UNREACHABLE
    return Exit.REFUSED if report.faults else Exit.DONE


def _with_names(settings: Settings, findings: Sequence[Finding]) -> list[Finding]:
    names = read_server_names(settings, (it.subject for it in findings if it.check in _CHECKS_OF_INSTANCES))
    return [
        replace(it, name=names.get(it.subject), message=it.message.replace(it.subject, names.label(it.subject), 1))
        for it in findings
    ]


def _draw_report(report: ledger_audit.AuditReport, of_placement: "AllocationAudit | None") -> None:
    screen = Screen()
    rows: list[list[TableCell]] = []
    for finding in report.findings:
        rows.append([Styled(finding.level, _COLOURS[finding.level]), finding.check, finding.message])
        rows += (["", "", f"  {command}"] for command in finding.commands)
    if rows:
        screen.table(["LEVEL", "CHECK", "FINDING"], rows)
    if of_placement:
        skipped = f", and skipped {of_placement.in_flight:,} in flight" if of_placement.in_flight else ""
        screen.line(f"Compared {plural(of_placement.servers, 'server')} with Placement{skipped}.")
    checked = f"{plural(report.instances, 'instance')} on {plural(report.hosts, 'host')}"
    notices = len(report.findings) - report.faults
    screen.line(f"Audited {checked}: {plural(report.faults, 'fault')}, {plural(notices, 'notice')}.")
