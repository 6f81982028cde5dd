"""The commands `inventory load`, which stores a file's hosts and aggregates, and `inventory dump`, which lists them."""

from argparse import Namespace

import msgspec

from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.inventory.csv_writer import to_csv
from shardsched.cli.files.inventory.reader import read_checked_inventory
from shardsched.cli.files.inventory.writer import to_builtins, to_yaml
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import encode_json_line, plural, print_bytes, print_result
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger, open_ledger_for_update
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.inventory import Inventory


def load(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with Progress.for_file(args.file):
        file = read_checked_inventory(args.file, settings)
    with Progress(f"Loading {plural(len(file.inventory.hosts), 'host')}"), open_ledger_for_update(settings) as ledger:
        try:
            result = ledger.apply_inventory_report(file.inventory, file.memberships, settings.router.load)
        except InvalidInput as error:
            raise file.locate_error(error) from None
    result = msgspec.structs.replace(result, warnings=(*file.warnings, *result.warnings))
    for warning in result.warnings:
        messages.warn(warning)
    if file.inventory == Inventory():
        messages.warn("the file lists no hosts, and nothing else to load")
    optional_counts = {"daemon set": result.daemon_sets, "image": result.images}
    counts = [plural(count, noun) for noun, count in optional_counts.items() if count]
    counts.append(f"{plural(result.hosts, 'host')} and {plural(result.aggregates, 'aggregate')}")
    changes = f"{result.changed:,} new or changed" if result.changed else "no change"
    # In an inventory, `load` is the measured CPU and memory use of hosts.
    summary = [] if file.inventory.has_only_load else [f"Loaded {', '.join(counts)}; {changes}."]
    if file.inventory.load:
        summary.append(f"Recorded the load of {plural(len(file.inventory.load), 'host')}.")
    print_result(args.format, result, " ".join(summary))
    return Exit.DONE


def dump(args: Namespace) -> int:
    warnings: list[str] = []
    settings = load_configuration(args).settings
    with Progress("Dumping"), open_ledger(settings) as ledger:
        inventory = ledger.dump()
        if args.format == "json":
            data = encode_json_line(to_builtins(inventory))
        elif args.format == "yaml":
            data = to_yaml(inventory).encode()
        else:
            text, warnings = to_csv(inventory)
            # Without a byte order mark, Excel reads UTF-8 as a legacy code page.
            data = text.encode("utf-8" if text.isascii() else "utf-8-sig")
    print_bytes([data])
    for warning in warnings:
        messages.warn(warning)
    return Exit.DONE
