"""The `shardsched` command of one version, bound to one configuration."""

import json


class CommandLine:
    """Runs commands with a configuration file that has the text `config`, and is written into `folder`."""

    def __init__(self, installation, folder, config):
        self.installation, self.folder = installation, folder
        self.config_file, self.config_dir = folder / "shardsched.conf", folder / "conf.d"
        # Naming a folder keeps the command from reading the machine's own shardsched.conf.d.
        self.config_dir.mkdir(parents=True)
        self.config_file.write_text(config)
        self.override("")
        self.options = ["--config-file", self.config_file, "--config-dir", self.config_dir]

    def override(self, config):
        """Replace the options that take precedence over the configuration file."""
        (self.config_dir / "overrides.conf").write_text(config)

    def __call__(self, command, *arguments, documents=None, status=0):
        """Run a command, and return the JSON objects that it prints.

        `documents` are written to a file, which becomes the last argument. `status` is the highest exit status allowed.
        """
        if documents is not None:
            file = self.folder / "input.json"
            file.write_text("\n".join(map(json.dumps, documents)))
            arguments = (*arguments, file)
        result = self.installation.run(*self.options, *command.split(), *arguments, "--format", "json")
        assert result.status in range(status + 1), f"`{command}` exited with {result.status}:\n{result.out}{result.err}"
        return result.rows

    def schedule(self, request):
        """Return the hosts of the request if it is placed, or else the error code."""
        [decision] = self("schedule", documents=[request], status=1)
        return decision.get("error") or [placement["host"] for placement in decision["placements"]]

    def hosts_by_instance(self):
        """Return the host of each instance. The destination of a move is left out."""
        return {row["instance"]: row["host"] for row in self("allocations") if row["state"] != "target"}

    def used_vcpus(self):
        return {row["name"]: row["used"].get("VCPU", 0) for row in self("host list")}

    def ticket_statuses(self, *ids):
        return [ticket["status"] for ticket in self("outcome", *ids, status=1)]


def request(*instances, vcpu=1, **fields):
    return {"instances": list(instances), "resources": {"VCPU": vcpu}} | fields
