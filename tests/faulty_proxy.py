"""A proxy in front of the real server, which lets a test inject faults."""

import http.client
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SIZE = "Inference-Header-Content-Length"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.body, self.body_size = body, len(body)
        with closing(http.client.HTTPConnection(self.server.upstream)) as real:
            real.request(self.command, self.path, body, dict(self.headers))
            reply = real.getresponse()
            self.content, self.size, status = reply.read(), reply.getheader(SIZE), reply.status
        self.inference = self.path.endswith("/infer")
        self.server.inferences += self.inference
        with suppress(OSError):
            if not self.server.fault(self):
                self.send(status, self.content, self.size)

    do_GET = do_POST

    def send(self, status, content, size=None, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(content))
        if size:
            self.send_header(SIZE, size)
        self.end_headers()
        self.wfile.write(content)
        return True

    def hang_up(self):
        self.close_connection = True
        return True


@contextmanager
def proxy(upstream, fault, tls=None, address=("127.0.0.1", 0)):
    """Yield a proxy's URL. If `fault(request)` returns true, the real reply is not sent."""
    with ThreadingHTTPServer(address, Handler) as server:
        server.upstream = upstream.removeprefix("http://")
        server.fault = fault
        server.inferences = 0
        server.stopped = threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://{address[0]}:{server.server_port}"
        finally:
            server.stopped.set()
            server.shutdown()
