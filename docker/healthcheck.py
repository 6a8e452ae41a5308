"""The image's HEALTHCHECK. The store says where its service listens, so any settings work."""

import json
import os
import signal
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

TIMEOUT = 4  # seconds; some engines never end a check that hangs


def check(store: str) -> None:
    url = json.loads(Path(store, "store.json").read_bytes()).get("url")
    if url is None:
        import tensorlib  # only with --no-http, as it loads NumPy

        signal.alarm(TIMEOUT)
        tensorlib.connect(store, timeout=1).stats()
        return
    address = urlsplit(url)
    if address.scheme == "https":
        # The certificate is for the service's outside name, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection: HTTPConnection = HTTPSConnection(address.netloc, context=context)
    else:
        connection = HTTPConnection(address.netloc)
    signal.alarm(TIMEOUT)
    connection.request("GET", "/healthz")
    reply = connection.getresponse()
    if reply.status != 200:
        raise HTTPException(f"status {reply.status}, {reply.read(1000)!r}")


if __name__ == "__main__":
    path = os.environ["TENSORLIB_STORE"]
    unhealthy = f"no healthy service at TENSORLIB_STORE, which is {path!r}"
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"{unhealthy}: timed out"))
    try:
        check(path)
    except (OSError, HTTPException) as error:
        sys.exit(f"{unhealthy}: {error}")
