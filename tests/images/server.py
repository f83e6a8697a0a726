"""An HTTP server on loopback that serves images, and misbehaves on request."""

import gzip
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class ImageServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.files, self.hits = {}, Counter()
        self.barrier = None  # at which each request for a file waits
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, (kind, _, rest) = self.server, self.path[1:].partition("?")[0].partition("/")
        server.hits[self.path] += 1
        with suppress(OSError):  # the client has given up
            if kind == "to":
                self._send(302, Location=unquote(rest))
            elif kind == "loop":
                self._send(302, Location="/loop")
            elif kind == "endless":
                self._send(200)
                while not server.closing.is_set():
                    self.wfile.write(bytes(1 << 20))
            elif kind == "huge":
                self._send(200, **{"Content-Length": 1 << 40})
            elif kind == "drip":  # of its headers, or of its body
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if rest else b"X: "))
                while not server.closing.wait(0.02):
                    self.wfile.write(b"x")
            elif kind == "gzip":
                self._send(200, gzip.compress(bytes(1 << 20)), **{"Content-Encoding": "gzip"})
            elif kind == "busy":
                self._send(503 if server.hits[self.path] == 1 else 200, server.files[rest])
            elif kind in server.files:
                if server.barrier:
                    server.barrier.wait(20)
                self._send(200, server.files[kind])
            else:
                self._send(404)

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
