"""A server in the place of a webhook, and findings as the detectors make them."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rankwatch.schema.findings import Finding


class Receiver:
    """`answer` is the status of each reply, or a function that gives it. `taken` has the accepted bodies."""

    def __init__(self, answer=200, tls=None):
        self.answer, self.seen, self.taken = answer, [], []
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = receiver.answer() if callable(receiver.answer) else receiver.answer
                receiver.seen.append(self)
                receiver.taken += [body] * (status == 200)
                self.send_response(status, f"about {self.path}")
                self.send_header("Location", "/elsewhere")
                self.end_headers()

            do_PATCH = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/services/T0/s3cr3t"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def finding(kind="weight_corruption", severity="critical", step=7, ranks=(1,), hosts=("node-1",), **more):
    fields = {
        "id": f"{kind}-{step}-{ranks}-{hosts}",
        "message": f"{kind} at step {step}",
        "time_ns": time.time_ns(),
        **more,
    }
    return Finding(kind=kind, severity=severity, step=step, ranks=list(ranks), hosts=list(hosts), **fields)
