"""The guests' network: one bridge, in a network namespace that has no other link and no route out."""

import json
from pathlib import Path

from .common import Failure, run, start

BRIDGE = "guests0"
PREFIX = "10.128.0."
HOST = PREFIX + "254"
CONTROLLER = PREFIX + "200"
# Google's script runner has this address built in. Here it is the rig's own, on the private bridge.
METADATA = "169.254.169.254"
APIS = [f"{name}.googleapis.com" for name in ("compute", "storage", "secretmanager", "cloudresourcemanager")]
PACKAGES = "packages.test"


def mac(address: str) -> str:
    return f"52:54:00:00:00:{int(address.removeprefix(PREFIX)):02x}"


def create(work: Path) -> None:
    run("ip", "link", "set", "lo", "up")
    if json.loads(run("ip", "-json", "route")):
        raise Failure("this network namespace has routes, so it is not a private one")
    run("ip", "link", "add", BRIDGE, "up", "type", "bridge")
    run("ip", "address", "add", f"{HOST}/24", "dev", BRIDGE)
    run("ip", "address", "add", f"{METADATA}/32", "dev", BRIDGE)
    addresses = (f"{PREFIX}{number}" for number in range(1, 254))
    settings = [
        *("keep-in-foreground", "no-resolv", "no-hosts", "no-ping", "leasefile-ro", "pid-file", "user=root"),
        # As in a VPC, a running VM's name resolves, and an unknown one fails at once.
        "address=/#/",
        f"log-facility={work}/logs/dnsmasq.log",
        f"dhcp-range={PREFIX}0,static,255.255.255.0",
        f"host-record=metadata.google.internal,{METADATA}",
        *(f"host-record={name},{HOST}" for name in [*APIS, PACKAGES]),
        *(f"dhcp-host={mac(address)},{address}" for address in addresses),
    ]
    (work / "dnsmasq.conf").write_text("\n".join(settings) + "\n")
    start(work / "logs/dnsmasq.log", "dnsmasq", f"--conf-file={work}/dnsmasq.conf")


def tap(address: str) -> str:
    """The port on the bridge for the guest with this address."""
    name = f"tap{address.removeprefix(PREFIX)}"
    if name not in [link["ifname"] for link in json.loads(run("ip", "-json", "link"))]:
        run("ip", "tuntap", "add", name, "mode", "tap")
        run("ip", "link", "set", name, "master", BRIDGE, "up")
    return name
