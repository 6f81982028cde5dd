"""Reads the measured start-up times of instances for `startup fit`.

The file is CSV with one row for each start, in shardsched's format or in that of the faas-sim benchmark.
"""

import re
from collections.abc import Callable

from shardsched.api.validation.coerce import UnquotedText, coerce
from shardsched.cli.files.formats.csv_records import CsvRecord, read_records
from shardsched.cli.files.formats.input_file import read_input_file
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.images import image_name
from shardsched.model.hosts.inventory import Inventory
from shardsched.model.text.names import check_name
from shardsched.planning.simulation.startup_fit import MeasuredStart

# faas-sim's cells are Python `repr` strings: a tuple for the host, and a `Bandwidth` object for a rate-limited link.
_FIRST_OF_PAIR = re.compile(r"\(\s*'([^']*)'\s*,.*\)")
_RATE_LIMIT = re.compile(r"Bandwidth\(\s*mbit\s*=\s*(\d{1,9}(?:\.\d{1,9})?)[,)].*", re.IGNORECASE)


def read_measured_starts(path: str, load_inventory: Callable[[], Inventory]) -> list[MeasuredStart]:
    """Return the successful starts. `load_inventory` is called only if a row lacks `bytes` and needs an image size."""
    source = read_input_file(path)
    sizes = _ImageSizes(load_inventory)

    def read(cells: CsvRecord) -> MeasuredStart | None:
        if cells.text("status").lower() not in ("", "passed"):
            return None
        pair = _FIRST_OF_PAIR.fullmatch(cells.required("host"))
        host = pair[1] if pair else cells.text("host")
        host_class = cells.text("class") or host
        # Each class of hosts gets an aggregate named `startup-CLASS` for its fitted parameters. Check that name too.
        for column, name in (("host", host), ("class", f"startup-{host_class}")):
            check_name(name, (column,))
        if not (seconds := cells.number("duration")):
            raise InvalidInput("a start cannot take 0 seconds", ("duration",))
        return MeasuredStart(host, host_class, _bytes_pulled(cells, host, sizes), _mbps(cells), seconds)

    if not (starts := [start for start in read_records(source, ("duration", "host"), read) if start]):
        raise InvalidInput(f"{source.name} holds no start that succeeded")
    return starts


class _ImageSizes:
    """Looks up image sizes in the inventory, which is loaded on first use."""

    def __init__(self, load_inventory: Callable[[], Inventory]) -> None:
        self._load_inventory = load_inventory
        # The size of each layer, by image name, then by architecture, and then by the layer's digest.
        self._layer_sizes: dict[str, dict[str, dict[str, int]]] | None = None
        self._architectures: dict[str, str | None] = {}

    def size_on_host(self, image: str, host: str) -> int:
        """Return the image's size for the host's architecture. If there is no such size, return the largest."""
        if self._layer_sizes is None:
            inventory = self._load_inventory()
            self._layer_sizes = {entry.name: entry.layers_by_architecture for entry in inventory.images}
            self._architectures = {entry.name: entry.architecture for entry in inventory.hosts}
        if not (layers_by_architecture := self._layer_sizes.get(image_name(image))):
            advice = "list it under `images` in the inventory, or add a column `bytes`"
            raise InvalidInput(f"the size of the image {quoted(image)} is not known; {advice}")
        sizes = {architecture: sum(layers.values()) for architecture, layers in layers_by_architecture.items()}
        return sizes.get(self._architectures.get(host) or "", max(sizes.values()))


def _bytes_pulled(cells: CsvRecord, host: str, sizes: _ImageSizes) -> int:
    if not (image_present := cells.text("image_present")) and not cells.text("bytes"):
        raise InvalidInput("say in `image_present` whether the host had the image, or in `bytes` how much it pulled")
    try:
        if image_present and coerce(UnquotedText(image_present), bool, from_yaml=True):
            return 0
    except InvalidInput as error:
        raise error.under_path("image_present") from None
    return cells.integer("bytes") if cells.text("bytes") else sizes.size_on_host(cells.required("image"), host)


def _mbps(cells: CsvRecord) -> float | None:
    column = "bandwidth_mbps" if cells.text("bandwidth_mbps") else "bandwidth"
    if (cell := cells.text(column)).lower() in ("", "none"):
        return None
    rate_limit = _RATE_LIMIT.fullmatch(cell)
    mbps = float(rate_limit[1]) if rate_limit else cells.number(column)
    if not mbps:
        raise InvalidInput("a link cannot have 0 Mbit/s; leave the cell empty if its speed is not known", (column,))
    return mbps
