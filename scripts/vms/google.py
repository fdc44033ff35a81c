"""Answers the guests under Google's own names, so that nothing on them is configured for a test.

Nearly all goes on to the emulator. Secret Manager and a mirror of Debian's packages are served here.
"""

import http.client
import json
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from . import network
from .common import Failure

EMULATOR = "127.0.0.1:8080"
# The emulator gives its VMs loopback addresses.
EMULATED_PREFIX = "127.1.0."
HOP_HEADERS = {"connection", "content-length", "transfer-encoding", "date"}
Reply = tuple[int, dict[str, str], bytes]


def forward(method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
    connection = http.client.HTTPConnection(EMULATOR)
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        status, kept, content = reply.status, dict(reply.getheaders()), reply.read()
    finally:
        connection.close()
    if path.startswith(("/compute/", "/emulator/")):
        content = content.replace(f'"{EMULATED_PREFIX}'.encode(), f'"{network.PREFIX}'.encode())
    return status, kept, content


def emulator(path: str, body: bytes | dict[str, Any] | None = None) -> Any:
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"authorization": "Bearer rig", "content-type": "application/json"}
    status, _, content = forward("GET" if body is None else "POST", path, headers, data or b"")
    if status != 200:
        raise Failure(f"the emulator answered {path} with {status}: {content.decode()}")
    return json.loads(content)


class Google:
    def __init__(self, image: Path, log: Path) -> None:
        self.packages, self.log = image / "apt", log
        self.secrets: dict[str, Any] = {}
        self.vm_ids: dict[str, str] = {}
        """The VM that has each address."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(image / "server.crt", image / "server.key")
        for address, port in [(network.METADATA, 80), (network.HOST, 80), (network.HOST, 443)]:
            server = Server((address, port), Handler)
            server.google = self
            if port == 443:
                server.socket = tls.wrap_socket(server.socket, True, do_handshake_on_connect=False)
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def answer(self, caller: str, method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
        host = headers.get("host")
        if host == network.PACKAGES:
            file = self.packages / path.rsplit("/", 1)[-1].replace("%25", "%").replace("%2b", "+")
            return (200, {}, file.read_bytes()) if file.is_file() else (404, {}, b"")
        if host == "secretmanager.googleapis.com":
            return self.secret(method, path, body) if "authorization" in headers else (401, {}, b"")
        if host in network.APIS:
            return forward(method, path, headers, body)
        if caller in self.vm_ids and path.startswith("/computeMetadata/v1/instance/"):
            return forward(method, f"/vm/{self.vm_ids[caller]}{path}", headers, body)
        # The controller has only a token. Neither it nor the project has any metadata items.
        if "/default/token" in path:
            return forward(method, path, headers, body)
        return (200, {}, b"{}") if "/attributes/?recursive=true" in path else (404, {}, b"")

    def secret(self, method: str, path: str, body: bytes) -> Reply:
        if method == "POST" and path.endswith(":addVersion"):
            self.secrets[path.removesuffix(":addVersion")] = json.loads(body)
            return 200, {}, b"{}"
        found = self.secrets.get(re.sub("/versions/latest:access$", "", path))
        return (200, {}, json.dumps(found).encode()) if found else (404, {}, b"")


class Server(ThreadingHTTPServer):
    google: Google

    def server_bind(self) -> None:
        # The standard one looks its own address up, and nothing here answers.
        self.socket.bind(self.server_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Server

    def handle(self) -> None:
        try:
            super().handle()
        except OSError as error:
            # A guest may lose its power at any moment.
            self.log_message("%s", error)

    def respond(self) -> None:
        headers = {key.lower(): value for key, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        caller = self.client_address[0]
        status, headers, content = self.server.google.answer(caller, self.command, self.path, headers, body)
        self.send_response(status)
        for key, value in headers.items():
            if key not in HOP_HEADERS:
                self.send_header(key, value)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, format: str, *args: Any) -> None:
        with self.server.google.log.open("a") as log:
            print(self.log_date_time_string(), self.client_address[0], format % args, file=log)
