"""What a `[runtime_class:NAME]` section may say."""

from typing import Final

from oslo_config import cfg, types

from shardsched.conf.opts.quotas import parse_amounts
from shardsched.conf.parsing.values import CheckedOpt

RUNTIME_CLASS_PREFIX: Final = "runtime_class:"
RUNTIME_CLASS_OPTIONS: Final[dict[str, cfg.Opt]] = {"overhead": CheckedOpt("overhead", types.List(), parse_amounts)}
