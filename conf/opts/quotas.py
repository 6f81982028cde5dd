"""What a `[quota:PROJECT]` section may say."""

import re
from collections.abc import Mapping
from typing import Final

from oslo_config import cfg, types

from shardsched.conf.parsing.problems import shown
from shardsched.conf.parsing.values import CheckedOpt
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.names import check_name

QUOTA_PREFIX: Final = "quota:"

_LIMIT = re.compile(r"(\S+?)\s*:\s*([0-9]{1,18})")


def project_name(name: str) -> str:
    """Unlike any other section's name it keeps its case, since projects compare byte for byte."""
    try:
        check_name(name, ())
    except InvalidInput as fault:
        raise ValueError(f"the project of a quota: {fault.cause}") from None
    return name


def parse_amounts(items: tuple[str, ...]) -> Mapping[str, int]:
    found: dict[str, int] = {}
    for item in items:
        limit = _LIMIT.fullmatch(item)
        if not limit or int(limit[2]) > limits.AMOUNT:
            raise ValueError(f"expected CLASS:AMOUNT with a whole amount, such as VCPU:100, got {shown(item)}")
        if limit[1] in found:
            raise ValueError(f"{shown(limit[1])} is listed twice; keep one")
        found[limit[1]] = int(limit[2])
    return found


QUOTA_OPTIONS: Final[dict[str, cfg.Opt]] = {"limits": CheckedOpt("limits", types.List(), parse_amounts)}
