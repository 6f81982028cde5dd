"""Check the types (mypy) and the import directions (import-linter) of every source folder.

Neither tool can follow setup.cfg's mapping of `db/` to `shardsched.db`, so both run on a temporary copy that is laid
out as the installed package is. Their settings are in pyproject.toml.
"""

import argparse
import configparser
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SETTINGS = ROOT / "pyproject.toml"
NOT_SOURCE = {"bench", "tests", "tools"}
CHECKS: dict[str, list[str | Path]] = {
    "types": ["mypy", "--config-file", SETTINGS, "--cache-dir", ROOT / ".mypy_cache", "shardsched", "tools"],
    "imports": ["lint-imports", SETTINGS, "--no-cache", "--no-logo"],
}


def source_folders() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    folders = [line.partition("=")[2].strip() for line in setup["options"]["package_dir"].strip().splitlines()]
    packages = {marker.parent.name for marker in ROOT.glob("*/__init__.py")}
    if unlisted_packages := sorted(packages - NOT_SOURCE - set(folders)):
        names = ", ".join(unlisted_packages)
        sys.exit(f"Not under package_dir in setup.cfg, so neither installed nor checked: {names}")
    return folders


def copy_source(copy_root: Path) -> None:
    caches = shutil.ignore_patterns("__pycache__")
    for folder in source_folders():
        shutil.copytree(ROOT / folder, copy_root / "shardsched" / folder, ignore=caches)
    shutil.copytree(ROOT / "tools", copy_root / "tools", ignore=caches)
    # `__init__.py` makes the copy a regular package, which hides an installed shardsched. Without that file, the copy
    # would be a namespace package, and Python would merge the two.
    (copy_root / "shardsched" / "__init__.py").touch()


def passes(check: str, copy_root: Path) -> bool:
    program, *arguments = CHECKS[check]
    command = [Path(sys.executable).parent / program, *arguments]
    process = subprocess.run(command, cwd=copy_root, stdout=subprocess.PIPE, text=True, check=False)
    # Without the `shardsched/` prefix, the paths in the output are those of the checkout.
    print(re.sub(r"^shardsched/", "", process.stdout, flags=re.MULTILINE), end="", flush=True)
    return process.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", nargs="?", choices=CHECKS, help="run only this check")
    only_check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as copy_root:
        copy_source(Path(copy_root))
        results = [passes(check, Path(copy_root)) for check in ([only_check] if only_check else CHECKS)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
