"""The progress line of `--apply` in Nova mode."""

from unittest.mock import Mock

import pytest

from shardsched.cli.views.planning.migrations import RunDisplay


@pytest.mark.parametrize(("others", "text"), [(0, "0 moves running"), (2, "0 moves running, and 2 other migrations")])
def test_other_migrations_are_mentioned_only_if_there_are_any(others, text):
    progress = Mock()
    RunDisplay("table", progress, Mock()).show_counts(completed=1, running=0, pending=2, others=others)
    progress.update.assert_called_once_with(text, 1, 3)
