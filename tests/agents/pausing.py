"""Prints a line for each POST, whose JSON says what to do before the answer.

`seconds` is a time to work. With `stop_unless`, the first replica to make that file stops itself.
"""

import json
import os
import signal
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(self.path)
        time.sleep(order.get("seconds", 0))
        with suppress(KeyError, FileExistsError):
            open(order["stop_unless"], "x").close()
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


server = HTTPServer if "ONE_THREAD" in os.environ else ThreadingHTTPServer
server(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
