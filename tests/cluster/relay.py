"""A TCP relay whose open connections can go silent without closing."""

import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class Relay(socketserver.ThreadingTCPServer):
    """Listens at its target's own address, for which that one's certificate holds."""

    daemon_threads = True

    def __init__(self, url):
        parts = urlsplit(url)
        self.target, self.open, self.closing = (
            (parts.hostname, parts.port),
            set(),
            threading.Event(),
        )
        super().__init__((parts.hostname, 0), _Connection)
        self.url = f"{parts.scheme}://{parts.hostname}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever).start()

    def silence(self):
        """Returns how many connections there were. Later ones work."""
        silenced, self.open = self.open, set()
        return len(silenced)

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.open.add(self)
        with socket.create_connection(self.server.target) as target:
            other = {self.request: target, target: self.request}
            while True:
                source = select.select(list(other), [], [])[0][0]
                if self not in self.server.open:
                    self.server.closing.wait()
                    return
                if not (data := source.recv(65536)):
                    self.server.open.discard(self)
                    return
                other[source].sendall(data)
