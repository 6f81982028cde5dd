"""Run `shardsched` commands in one interpreter, so that the imports are paid for once.

Each line of input is a command's arguments, and each line of output is its result. With arguments, the script runs
that one command instead, as the installed `shardsched` program does.
"""

import json
import os
import sys
import tempfile
import traceback
from importlib import metadata

[ENTRY_POINT] = metadata.distribution("shardsched").entry_points.select(group="console_scripts", name="shardsched")


def call_main(arguments):
    sys.argv = ["shardsched", *arguments]
    try:
        return ENTRY_POINT.load()() or 0
    except SystemExit as stop:
        return stop.code or 0
    except Exception:
        traceback.print_exc()
        return None


def run_command(arguments):
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        status = call_main(arguments)
        sys.stdout.flush()
        sys.stderr.flush()
        out.seek(0)
        err.seek(0)
        return {"status": status, "out": out.read().decode(), "err": err.read().decode(errors="replace")}


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(ENTRY_POINT.load()())
    with os.fdopen(os.dup(1), "w") as results:
        for line in sys.stdin:
            print(json.dumps(run_command(json.loads(line))), file=results, flush=True)
