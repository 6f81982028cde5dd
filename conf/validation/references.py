"""Expands references to other options: `$option` and `${section.option}`. `$$` or `\\$` is a dollar sign.

oslo.config's substitution cannot be used. It prints passwords in its errors, lets a secret option be copied into
a displayed option, and cannot refer to options that are not registered, such as Nova's `$my_ip`.
"""

import re
from collections.abc import Mapping

from oslo_config import cfg

from shardsched.conf.opts.nova import KEYSTONEAUTH_SECTIONS
from shardsched.conf.parsing.problems import is_secret_name, mask_password
from shardsched.conf.validation.schema import Schema, UnknownNameError

_REFERENCE = re.compile(r"\\\$|\$\$|\$([a-z_]\w*)|\$\{([a-z_][\w.]*)\}", re.ASCII | re.IGNORECASE)
_MAX_DEPTH = 4


class ReferenceExpander:
    """Expands `$` references. `texts` maps each (section, option name) that is set to its unexpanded text."""

    def __init__(self, schema: Schema, texts: Mapping[tuple[str, str], str]) -> None:
        self._schema, self._texts = schema, texts

    def expand(self, section: str, text: str, is_secret: bool, depth: int = 0) -> str:
        """Expand the value of an option in `section`. The value may refer to a secret option only if `is_secret`."""

        def replace(reference: re.Match[str]) -> str:
            if not (name := reference[1] or reference[2]):
                return "$"
            if depth == _MAX_DEPTH:
                raise ValueError("its $ references go in a circle or are nested too deeply; write it without them")
            if not (target := self._find_target(section, name)):
                # In a password, the text after the $ is part of the secret, so the message must not quote that text.
                subject = "a $ in the value" if is_secret or mask_password(text) != text else f"${name[:80]}"
                cause = f"{subject} is read as the name of an option, but no such option is set"
                raise ValueError(f"{cause}; set it (Nova's defaults are not known here), or write $$ for a dollar sign")
            target_section, opt = target
            if opt.secret and not is_secret:
                raise ValueError(f"${name} may hold a password, so it cannot be used here")
            target_text = self._texts.get((target_section, opt.dest), "" if opt.default is None else str(opt.default))
            return self.expand(target_section, target_text, is_secret, depth + 1)

        return _REFERENCE.sub(replace, text)

    def _find_target(self, current_section: str, name: str) -> tuple[str, cfg.Opt] | None:
        """Return the section and the option that `$name` refers to, or None if there is no such option."""
        explicit_section, _, key = name.rpartition(".")
        sections = [explicit_section] if explicit_section else [current_section, "DEFAULT"]
        for section in sections:
            is_set = (section, key) in self._texts
            try:
                opt = self._schema.find_opt(section, key)
            except UnknownNameError:
                if is_set:
                    is_secret = is_secret_name(key) or bool(re.search("key|connection|url", key))
                    return section, cfg.StrOpt(key, secret=is_secret)
            else:
                # In a keystoneauth section, `find_opt` succeeds for any name, so only an option that is set counts.
                if is_set or section not in KEYSTONEAUTH_SECTIONS:
                    return section, opt
        return None
