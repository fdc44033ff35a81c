#!/usr/bin/env python3
"""Stands in for `gcloud` on the controller. It knows the manual's commands, and refuses any other."""

import argparse
import base64
import json
import os
import sys
import urllib.parse
from pathlib import Path
from typing import Any

PROJECT = "my-project"
STORAGE = "https://storage.googleapis.com"
# The emulator has no projects, accounts or permissions, and the controller exists already.
WITHOUT_EFFECT = (
    "config set project ",
    "services enable ",
    "iam service-accounts ",
    "projects add-iam-policy-binding ",
    "storage buckets add-iam-policy-binding ",
    "secrets add-iam-policy-binding ",
    "compute instances create hpc-controller ",
)


def post(url: str, body: bytes | dict[str, Any]) -> None:
    # This import takes an emulated guest seconds, and most commands send nothing.
    import urllib.request

    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": "Bearer admin", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(url, data, headers)).close()


def upload(files: list[str], folder: str) -> None:
    bucket, prefix = folder.removeprefix("gs://").split("/", 1)
    for file in files:
        name = urllib.parse.quote(prefix + os.path.basename(file), "")
        post(
            f"{STORAGE}/upload/storage/v1/b/{bucket}/o?uploadType=media&name={name}", Path(file).read_bytes()
        )


def create_template(name: str, words: list[str]) -> None:
    parser = argparse.ArgumentParser("gcloud compute instance-templates create", allow_abbrev=False)
    flags = "machine-type maintenance-policy image-family image-project boot-disk-type service-account scopes"
    for flag in [*flags.split(), "metadata", "metadata-from-file"]:
        parser.add_argument(f"--{flag}", required=True)
    given = parser.parse_args(words)
    items = dict(pair.split("=", 1) for pair in given.metadata.split(","))
    key, file = given.metadata_from_file.split("=")
    items[key] = Path(file).read_text()
    # An instance does not show its image's family.
    items["test-vms-image"] = given.image_family
    image = f"projects/{given.image_project}/global/images/family/{given.image_family}"
    disk = {"sourceImage": image, "diskType": given.boot_disk_type}
    scope = f"https://www.googleapis.com/auth/{given.scopes}"
    properties = {
        "machineType": given.machine_type,
        "scheduling": {"onHostMaintenance": given.maintenance_policy, "automaticRestart": True},
        "disks": [{"boot": True, "autoDelete": True, "type": "PERSISTENT", "initializeParams": disk}],
        "networkInterfaces": [{"name": "nic0", "network": f"projects/{PROJECT}/global/networks/default"}],
        "serviceAccounts": [{"email": given.service_account, "scopes": [scope]}],
        "metadata": {"items": [{"key": key, "value": value} for key, value in items.items()]},
    }
    url = f"https://compute.googleapis.com/compute/v1/projects/{PROJECT}/global/instanceTemplates"
    post(url, {"name": name, "properties": properties})


def main() -> None:
    match sys.argv[1:]:
        case words if " ".join(words).startswith(WITHOUT_EFFECT):
            pass
        case ["storage", "buckets", "create", bucket]:
            post(f"{STORAGE}/storage/v1/b?project={PROJECT}", {"name": bucket.removeprefix("gs://")})
        case ["storage", "cp", *files, folder]:
            upload(files, folder)
        case ["secrets", "create", name, "--data-file", "-"]:
            payload = {"data": base64.b64encode(sys.stdin.buffer.read()).decode()}
            url = f"https://secretmanager.googleapis.com/v1/projects/{PROJECT}/secrets/{name}:addVersion"
            post(url, {"payload": payload})
        case ["compute", "instance-templates", "create", name, *words]:
            create_template(name, words)
        case words:
            sys.exit(f"gcloud's stand-in does not know: {' '.join(words)}")


if __name__ == "__main__":
    main()
