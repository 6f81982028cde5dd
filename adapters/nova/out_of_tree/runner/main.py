"""Starts the runner, the program that runs out-of-tree filters and weighers.

Usage: `python main.py SOCKET_FD NOVA_CONF...`
"""

import importlib
import importlib.util
import sys
from pathlib import Path

_PACKAGE = "shardsched_runner"


def main() -> None:
    folder = Path(__file__).resolve().parent
    # An out-of-tree class may import a module with the same name as a file in this folder. To keep that file from
    # shadowing the module, the folder is taken off sys.path and imported as a package.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location(_PACKAGE, folder / "__init__.py")
    assert spec
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{_PACKAGE}.fork_server").serve(int(sys.argv[1]), sys.argv[2:])


if __name__ == "__main__":
    main()
