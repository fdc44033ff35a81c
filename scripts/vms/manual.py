"""The manual's own commands and settings, read from its pages."""

import re

from .common import ROOT, Failure

# One command: its continued lines, and its here-document if it has one.
COMMAND = re.compile(r"^[^\n]*<<'(\w+)'\n.*?^\1$|^(?:[^\n]*\\\n)*[^\n]+", re.MULTILINE | re.DOTALL)


def page(name: str) -> str:
    return (ROOT / "docs" / name).read_text()


def commands(name: str, heading: str) -> list[str]:
    """Those of the first `sh` block under a heading that begins so."""
    found = re.search(rf"^#+ {re.escape(heading)}.*?^```sh\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)
    if not found:
        raise Failure(f"docs/{name} has no commands under a heading `{heading}`")
    return [command[0] for command in COMMAND.finditer(found[1])]


def only(listed: list[str], part: str) -> str:
    found = [command for command in listed if part in command]
    if len(found) != 1:
        raise Failure(f"the manual should have one command with `{part}`, and has {len(found)}")
    return found[0]


def job_script() -> str:
    found = re.search(r"^Prolog=(\S+)", page("nodes.md"), re.MULTILINE)
    if not found:
        raise Failure("docs/nodes.md no longer shows the Prolog line")
    return found[1]
