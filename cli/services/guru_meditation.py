"""Writes a Guru Meditation report on SIGUSR2, as other OpenStack services do. Child processes inherit the handler."""

from importlib.metadata import version
from types import SimpleNamespace

from oslo_reports.guru_meditation_report import TextGuruMeditation

from shardsched.conf.settings import Settings


def report_on_sigusr2(settings: Settings, program: str) -> None:
    package = SimpleNamespace(
        product_string=lambda: "shardsched", version_string_with_package=lambda: version("shardsched")
    )
    TextGuruMeditation.setup_autorun(package, program, settings.nova.reports_dir if settings.nova else None)
