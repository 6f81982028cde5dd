"""`python -m stack.launch PROGRAM ARGS` runs an installed command with Nova kept on loopback."""

import sys
from importlib import metadata


def main():
    del sys.argv[0]
    [program] = metadata.entry_points(group="console_scripts", name=sys.argv[0])
    run = program.load()
    if program.name == "nova-compute":
        from stack import driver

        sys.modules["nova.virt.stack"] = driver  # Nova looks for drivers only under nova.virt.
    return run()


if __name__ == "__main__":
    sys.exit(main())
