"""Stands in for the `openstack` command on a seeded fleet, which has no nova-api and no Glance.

Traits and allocations go to real Placement.
Aggregate metadata and extra specs go to Nova's API database, as nova-api would write them.
Images are the properties in a JSON file, by id. An unknown command or option fails.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pymysql
import requests


def placement(method, path, body=None):
    with requests.Session() as session:
        session.trust_env = False
        headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.28"}
        response = session.request(method, os.environ["PLACEMENT_URL"] + path, json=body, headers=headers, timeout=90)
    response.raise_for_status()
    return response.json() if response.content else None


def change_api_database(statement, *values):
    url = urlsplit(os.environ["API_DATABASE"])
    account = {"user": url.username, "password": url.password or "", "database": url.path[1:]}
    with pymysql.connect(host=url.hostname, port=url.port, autocommit=True, **account) as connection:
        assert connection.cursor().execute(statement, values), f"nothing matches {values}"


def change_allocations(action, consumer, args):
    path = f"/allocations/{consumer}"
    if action == "delete":
        return placement("DELETE", path)
    body = placement("GET", path)
    if action == "unset":
        body["allocations"] = {key: share for key, share in body["allocations"].items() if key not in args.provider}
    else:
        shares = [dict(pair.split("=") for pair in text.split(",")) for text in args.allocation]
        providers = [share.pop("rp") for share in shares]
        amounts = [{"resources": {name: int(amount) for name, amount in share.items()}} for share in shares]
        body = {
            "allocations": dict(zip(providers, amounts, strict=True)),
            "consumer_generation": body.get("consumer_generation"),
            "project_id": args.project_id[0],
            "user_id": args.user_id[0],
        }
    return placement("PUT", path, body)


def build_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="+")
    parser.add_argument("--all", action="store_true")
    for option in ("--os-placement-api-version", "--property", "--trait", "-f", "-c"):
        parser.add_argument(option, action="append", default=[])
    for option in ("--allocation", "--provider", "--project-id", "--user-id"):
        parser.add_argument(option, action="append", default=[])
    return parser


def main():
    parser = build_parser()
    args = parser.parse_intermixed_args()
    properties = dict(entry.split("=", 1) for entry in args.property)
    image_file = Path(os.environ["IMAGES"])
    images = json.loads(image_file.read_text())
    match args.words:
        case ["trait", "create", name]:
            placement("PUT", f"/traits/{name}")
        case ["resource", "provider", "trait", "list", provider]:
            sys.stdout.writelines(
                f"{it}\n" for it in placement("GET", f"/resource_providers/{provider}/traits")["traits"]
            )
        case ["resource", "provider", "trait", "set", provider]:
            path = f"/resource_providers/{provider}/traits"
            placement("PUT", path, placement("GET", path) | {"traits": args.trait})
        case ["resource", "provider", "allocation", "set" | "unset" | "delete" as action, consumer]:
            change_allocations(action, consumer, args)
        case ["aggregate", "set", name]:
            insert = (
                "REPLACE aggregate_metadata (aggregate_id, `key`, value, created_at) SELECT id, %s, %s, UTC_TIMESTAMP()"
            )
            for key, value in properties.items():
                change_api_database(f"{insert} FROM aggregates WHERE name = %s", key, value, name)
        case ["aggregate", "remove", "host", name, host]:
            aggregate = "(SELECT id FROM aggregates WHERE name = %s)"
            change_api_database(
                f"DELETE FROM aggregate_hosts WHERE aggregate_id = {aggregate} AND host = %s", name, host
            )
        case ["flavor", "set", flavor]:
            insert = "REPLACE flavor_extra_specs (flavor_id, `key`, value) SELECT id, %s, %s"
            for key, value in properties.items():
                change_api_database(f"{insert} FROM flavors WHERE flavorid = %s", key, value, flavor)
        case ["image", "list"]:
            sys.stdout.writelines(f"{image}\n" for image in images if properties.items() <= images[image].items())
        case ["image", "set", image]:
            image_file.write_text(json.dumps(images | {image: images[image] | properties}))
        case _:
            parser.error(f"unknown command {args.words}")


if __name__ == "__main__":
    main()
