"""`python -m stack.schema NOVA_CONF CELLS_JSON` creates Nova's tables and maps its cells.

That takes seven runs of nova-manage, each of which spends most of its time importing Nova.
"""

import json
import sys

from nova import config, context, objects
from nova.db import migration


def main(nova_conf, cells):
    config.parse_args(["schema"], default_config_files=[nova_conf])
    objects.register_all()
    admin = context.get_admin_context()
    migration.db_sync(database="api")
    for cell in json.loads(cells):
        mapping = objects.CellMapping(admin, **cell)
        mapping.create()
        with context.target_cell(admin, mapping) as targeted:
            migration.db_sync(database="main", context=targeted)


if __name__ == "__main__":
    main(*sys.argv[1:])
