"""A real S3 server on loopback."""

import json
import re
import socket
import threading
from contextlib import contextmanager, suppress

import httpx

from tests.processes import started
from tests.support import free_port, program


class Link:
    """Forwards connections to a port, unless it is `down`."""

    def __init__(self, port):
        self.port = port
        self.down = False
        self.replies_to_lose = 0  # of conditional PUTs, which the server still carries out
        self.requests = []  # the first line of each
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def cut(self):
        self.down = True
        try:
            yield
        finally:
            self.down = False

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.socket()
                far.connect(("127.0.0.1", self.port))
                doomed = threading.Event()
                for ends in (near, far, doomed, False), (far, near, doomed, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, doomed, replies):
        with source, suppress(OSError):
            while (chunk := source.recv(2**16)) and not self.down:
                if not replies and (line := re.match(rb"[A-Z]+ /\S*(?= HTTP/)", chunk)):
                    self.requests.append(line[0].decode())
                if self.replies_to_lose and b"If-None-Match" in chunk:
                    self.replies_to_lose -= 1
                    doomed.set()
                if replies and doomed.is_set() and b" 200 " in chunk:
                    break
                target.sendall(chunk)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextmanager
def seaweed(folder, users=None):
    """`users` maps each access key, which is also its secret, to the actions that it may take."""
    command = [program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", f"-dir={folder}", "-volume.max=100"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.preStopSeconds=0"]
    ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
    for part, port in ports.items():
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={free_port()}"]
    command += ["-s3.port.iceberg=0"]
    if users:
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": key}], "actions": actions}
            for key, actions in users.items()
        ]
        (folder / "users.json").write_text(json.dumps({"identities": identities}))
        command += [f"-s3.config={folder / 'users.json'}"]

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{ports['s3']}/healthz").is_success

    with started(command, folder / "weed.log", cwd=folder) as server:
        server.until(answers)
        link = Link(ports["s3"])
        with link.listener:
            yield link
        server.process.kill()  # it would take its time to stop
        server.wait()
