"""Create, list and delete VMs on the emulator with Google's own Python client.

Usage: google_client.py EMULATOR_URL TEMPLATE
"""

import sys
from typing import Any

from google.oauth2.credentials import Credentials
from googleapiclient import discovery, errors  # type: ignore[import-untyped]

PLACE = {"project": "lab", "zone": "us-central1-a"}
NAMES = ["python-0", "python-1", "python-2"]


def main(url: str, template: str) -> None:
    compute = discovery.build(
        "compute",
        "v1",
        credentials=Credentials(token="any"),  # type: ignore[no-untyped-call]
        static_discovery=True,
        client_options={"api_endpoint": f"{url}/compute/v1/"},
    )
    instances = compute.instances()

    def finish(request: Any) -> None:
        name = request.execute()["name"]
        done = compute.zoneOperations().wait(**PLACE, operation=name).execute()
        assert done["status"] == "DONE" and "error" not in done, done

    def listed() -> dict[str, str]:
        found: dict[str, str] = {}
        request = instances.list(**PLACE, filter="labels.by=python", maxResults=2)
        while request is not None:
            page = request.execute()
            found |= {vm["name"]: vm["status"] for vm in page.get("items", [])}
            request = instances.list_next(request, page)
        return found

    body = {
        "count": str(len(NAMES)),
        "perInstanceProperties": {name: {} for name in NAMES},
        "sourceInstanceTemplate": f"global/instanceTemplates/{template}",
        "instanceProperties": {"labels": {"by": "python"}},
    }
    finish(instances.bulkInsert(**PLACE, body=body))
    assert listed() == dict.fromkeys(NAMES, "RUNNING"), listed()
    for name in NAMES:
        finish(instances.delete(**PLACE, instance=name))
    assert listed() == {}, listed()
    try:
        instances.get(**PLACE, instance=NAMES[0]).execute()
    except errors.HttpError as error:
        assert error.status_code == 404 and "was not found" in error.reason, error
    else:
        sys.exit("a deleted VM can still be read")
    print(f"created, listed and deleted {len(NAMES)} VMs")


if __name__ == "__main__":
    main(*sys.argv[1:])
