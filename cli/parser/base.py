"""Extensions to argparse: nested subcommands, common options and "did you mean" hints."""

import argparse
import difflib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from shardsched.cli.views.messages import escape_unprintable

REQUEST_FILE_HELP = "requests as JSON Lines, JSON or YAML; - for standard input"


class ConfigPath(NamedTuple):
    path: str
    is_folder: bool


class _StoreOnce(argparse.Action):
    """Stores an option's value, and rejects a second, different value. argparse would silently keep the last value."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        given_values = vars(namespace).setdefault("given_values", {})
        if (first_value := given_values.setdefault(self.dest, value)) != value:
            parser.error(f"{option} takes one value, but got {first_value!r} and {value!r}")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    """Argument parser that reports errors briefly and suggests corrections for typos."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.register("action", None, _StoreOnce)  # This sets the action of every argument that names no action.

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {escape_unprintable(message)}\nSee `{self.prog} --help`.\n")

    def reject_argument(self, argument: str) -> NoReturn:
        options = [option for action in self._actions for option in action.option_strings]
        hint = _suggest(argument.partition("=")[0], options) if argument.startswith("-") else ""
        self.error(f"unexpected argument {argument!r}{hint}")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        """Replace argparse's "invalid choice" error with one that has a hint."""
        if action.choices is None or value in action.choices:
            return
        # In `shardsched --format json host list`, argparse reads `json` as the name of the command.
        if action.nargs == argparse.PARSER and value in ("table", "json", "yaml", "csv"):
            hint = "; --format goes after the command"
        else:
            hint = _suggest(value, list(action.choices)) or f"; choose from {', '.join(action.choices)}"
        raise argparse.ArgumentError(action, f"unknown value {value!r}{hint}")


class CommandGroup:
    """The subcommands of one parser, such as those of `shardsched` or of `shardsched host`."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
        parser.set_defaults(run=None, parser=parser)

    def add_group(self, name: str, summary: str) -> "CommandGroup":
        return CommandGroup(self._add_parser(name, summary, None))

    def add(
        self, name: str, run: str, summary: str, epilog: str | None = None, formats: Sequence[str] = ("table", "json")
    ) -> argparse.ArgumentParser:
        """Add a command. `run` names its function as `module:function`, relative to `shardsched.cli.commands`."""
        parser = self._add_parser(name, summary, epilog)
        parser.set_defaults(run=run, parser=parser)
        if formats:
            help_text = "output format; json prints one object per line (default: %(default)s)"
            # "store" is used instead of `_StoreOnce`, so that the last --format wins. A command line can then override
            # the format that an alias or a wrapper script sets.
            parser.add_argument("--format", "-f", action="store", choices=formats, default=formats[0], help=help_text)
        add_config_options(parser, dest_prefix="command_")
        return parser

    def _add_parser(self, name: str, summary: str, epilog: str | None) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return self._subparsers.add_parser(name, help=summary, description=description, epilog=epilog)


def add_config_options(parser: argparse.ArgumentParser, dest_prefix: str = "") -> None:
    """Add the options that choose the configuration files.

    They may come before or after the command's name. The command's parser needs a `dest_prefix`, because its values
    would otherwise overwrite those of the top-level parser.
    """
    # Both flags add to one list, because with --as-nova-scheduler, files and folders are read in the order given.
    dest = f"{dest_prefix}config_paths"
    for kind, help_text in (
        ("file", "a configuration file; repeatable, and later files override earlier ones"),
        ("dir", "a directory of *.conf files, read after the files; repeatable"),
    ):
        to_path = functools.partial(ConfigPath, is_folder=kind == "dir")
        parser.add_argument(
            f"--config-{kind}",
            dest=dest,
            action="append",
            type=to_path,
            default=[],
            metavar=kind.upper(),
            help=help_text,
        )
    parser.add_argument(
        "--as-nova-scheduler",
        dest=f"{dest_prefix}as_nova_scheduler",
        action="store_true",
        help="read the same configuration files as shardsched-nova-scheduler, in the same order",
    )


def _suggest(word: str, choices: Sequence[str]) -> str:
    matches = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""
