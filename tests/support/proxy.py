"""Small web servers on loopback, and a reverse proxy with TLS that is set up as the manual says."""

import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from .outside import program


@contextmanager
def serving(answer, tls=None):
    """`answer` takes a request's handler, and gives a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class TlsProxy:
    """While it is `cut_off` it answers 502, as a proxy does when its upstream is down."""

    def __init__(self, upstream, pem):
        self.upstream, self.cut_off = upstream, False
        command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy"
        subprocess.run([program("openssl"), *command.split(), "-keyout", pem, "-out", pem], check=True)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(pem)

    def serving(self):
        return serving(self._forward, self._tls)

    def _forward(self, asked):
        headers = dict(asked.headers) | {"Host": "localhost", "X-Forwarded-Proto": "https"}
        body = asked.rfile.read(int(asked.headers.get("Content-Length", 0)))
        if self.cut_off:
            return 502, [("Content-Type", "text/html")], b"<h1>Bad Gateway</h1>"
        with closing(HTTPConnection(urlsplit(self.upstream).netloc)) as upstream:
            upstream.request(asked.command, asked.path, body, headers)
            answer = upstream.getresponse()
            return answer.status, answer.getheaders(), answer.read()
