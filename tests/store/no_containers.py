"""Prints why a buffer refuses an Azure account that has no containers. Run it with `isolation.run`."""

import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import replaydb as rdb
from benchmarks import isolation


class NoContainers(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(404)
        self.send_header("x-ms-error-code", "ContainerNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_PUT = do_GET


if __name__ == "__main__":
    isolation.enter()
    server = ThreadingHTTPServer(("127.0.0.1", 0), NoContainers)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["AZURE_STORAGE_CONNECTION_STRING"] = (
        f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint=http://127.0.0.1:{server.server_port}/dummy"
    )
    try:
        rdb.Buffer(10, sys.argv[1], mirror="az://mistyped/run").close()
    except rdb.RemoteError as error:
        print(error)
