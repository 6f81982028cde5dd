"""Finds the log destinations in nova.conf that this process cannot use, and chooses what to use instead.

The checks never open a log file. `config check` may run as root, so opening could create a file that belongs to root,
which the service could not write.
"""

import ast
import configparser
import contextlib
import logging.handlers
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from oslo_config import cfg
from oslo_log import handlers

from shardsched.model.errors import quoted

_TO_STDERR = "so the log goes to stderr"
_HAS_JOURNAL = handlers.journal is not None  # type: ignore[attr-defined]


class LogFallback(NamedTuple):
    """The option values that replace an unusable log destination, and the warning that says so."""

    warning: str
    overrides: dict[str, object]  # The values to give to oslo.log's options.

    def apply(self, conf: cfg.ConfigOpts) -> None:
        for name, value in self.overrides.items():
            conf.set_override(name, value)


def find_fallbacks(conf: cfg.ConfigOpts) -> Iterator[LogFallback]:
    if conf.log_config_append:
        if not (cause := _log_config_problem(conf.log_config_append)):
            # With a usable logging configuration file, oslo.log ignores the options that are checked below.
            return
        subject = f"[DEFAULT] log_config_append: {quoted(conf.log_config_append)}"
        warning = f"{subject} cannot be used ({cause}), {_TO_STDERR}; fix the file, or override the option"
        yield LogFallback(warning, {"log_config_append": None, "use_stderr": True})
    if conf.log_dir or conf.log_file:
        path = Path(conf.log_dir or "", conf.log_file or "")
        if cause := _file_problem(path) if conf.log_file else _folder_problem(path):
            option = "log_file" if conf.log_file else "log_dir"
            warning = f"[DEFAULT] {option}: {cause}, {_TO_STDERR}; run as Nova's user, or override {option}"
            yield LogFallback(warning, {"log_dir": None, "log_file": None, "use_stderr": True})
    if conf.use_journal and not _HAS_JOURNAL:
        cause = "[DEFAULT] use_journal needs the package systemd-python"
        warning = f"{cause}, {_TO_STDERR}; under systemd, stderr also reaches the journal"
        yield LogFallback(warning, {"use_journal": False, "use_stderr": True})
    if conf.publish_errors:
        # oslo.log's handler for this option reads the global `cfg.CONF`, into which shardsched does not load nova.conf.
        yield LogFallback("[DEFAULT] publish_errors has no effect; errors are only logged", {"publish_errors": False})


def only_stderr(error: Exception) -> LogFallback:
    """Return a fallback that logs only to stderr, for an error that `find_fallbacks` did not foresee."""
    overrides: dict[str, object] = {"log_config_append": None, "log_dir": None, "log_file": None}
    overrides |= {"use_journal": False, "use_syslog": False, "publish_errors": False, "default_log_levels": []}
    return LogFallback(f"The log cannot be set up ({error}), {_TO_STDERR}", overrides | {"use_stderr": True})


def _log_config_problem(path: str) -> str | None:
    """Return why a Python logging configuration file cannot be used, or None if no problem is found."""
    parser = configparser.RawConfigParser()
    try:
        parser.read_string(Path(path).read_text())
        names = {kind: parser[f"{kind}s"]["keys"].replace(",", " ").split() for kind in ("handler", "formatter")}
        sections = [parser[f"{kind}_{name}"] for kind in names for name in names[kind]]
    except OSError as error:
        return str(error.strerror)
    except (configparser.Error, KeyError, UnicodeError):
        return "it is not a logging configuration"
    return next(filter(None, map(_class_problem, sections)), None)


def _class_problem(section: configparser.SectionProxy) -> str | None:
    """Check the class of a handler or a formatter, which is named either in full or relative to `logging`."""
    if not (name := section.get("class")):
        return None
    try:
        cls = pkgutil.resolve_name(f"logging.{name}" if hasattr(logging, name.partition(".")[0]) else name)
    except (ImportError, AttributeError, ValueError):
        return f"its class {quoted(name)} is not installed"
    if cls is handlers.OSJournalHandler and not _HAS_JOURNAL:
        return f"its class {quoted(name)} needs the package systemd-python"
    if isinstance(cls, type) and issubclass(cls, logging.FileHandler):
        # Arguments that are not literals are left for the logging module to evaluate when the service starts.
        with contextlib.suppress(ValueError, SyntaxError, LookupError, TypeError):
            return _file_problem(Path(ast.literal_eval(section["args"])[0]))
    return None


def _file_problem(path: Path) -> str | None:
    if not os.access(path, os.F_OK):
        return _folder_problem(path.parent)
    return None if os.access(path, os.W_OK) and not path.is_dir() else f"this user cannot write {quoted(str(path))}"


def _folder_problem(path: Path) -> str | None:
    is_writable = os.access(path, os.W_OK | os.X_OK) and path.is_dir()
    return None if is_writable else f"this user cannot create files in {quoted(str(path))}"
