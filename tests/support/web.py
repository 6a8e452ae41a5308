"""A web server on loopback, which also answers enough of the S3 and Hugging Face protocols."""

import gzip
import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Web(ThreadingHTTPServer):
    """Serves ``files``, by path. Its attributes say how."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.files, self.requests, self.redirects, self.statuses = {}, [], {}, {}
        self.framing = "length"  # or "chunked", or "close"
        self.ranges = self.etags = True
        self.gzip = False
        self.cut = {}  # after how many bytes, for each path
        self.half_way = None  # called once, when the first half of a file has been sent

    def handle_error(self, request, address):
        pass  # clients hang up

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def _etag(data):
    return f'"{hashlib.sha1(data).hexdigest()}"'


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _reply(self, status, body=b"", **headers):
        self._begin(status, {"Content-Length": len(body)} | headers)
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        web, url = self.server, urlsplit(self.path)
        path, query = unquote(url.path), parse_qs(url.query)
        web.requests.append((self.path, self.headers))
        if path in web.statuses:
            self._reply(web.statuses[path])
        elif path in web.redirects:
            self._reply(302, Location=web.redirects[path])
        elif "list-type" in query:
            self._list_bucket(f"{path.rstrip('/')}/", query.get("prefix", [""])[0])
        elif found := re.fullmatch(r"/api/models/(org/model)(?:(/tree/main)(/.*)?|/.*)?", path):
            self._describe_model(*found.groups())
        elif path in web.files:
            with suppress(OSError):
                self._send(path)
        else:
            self._reply(404)

    do_HEAD = do_GET

    def _below(self, folder, prefix=""):
        """The size of each file in a folder, and None for each folder in it."""
        found = {}
        for path, data in self.server.files.items():
            if path.startswith(folder + prefix):
                name, slash, _ = path.removeprefix(folder + prefix).partition("/")
                found[prefix + name] = None if slash else data
        return found.items()

    def _list_bucket(self, bucket, prefix):
        items = [
            f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
            if data is None
            else f"<Contents><Key>{key}</Key><Size>{len(data)}</Size><ETag>{_etag(data)}</ETag>"
            "</Contents>"
            for key, data in self._below(bucket, prefix)
        ]
        count = f"<KeyCount>{len(items)}</KeyCount>"
        self._reply(200, f"<ListBucketResult>{count}{''.join(items)}</ListBucketResult>".encode())

    def _describe_model(self, repo, is_tree, folder):
        tree = [
            {"type": "directory", "path": key, "oid": "0"}
            if data is None
            else {"type": "file", "path": key, "size": len(data), "oid": _etag(data)}
            for key, data in self._below(
                f"/{repo}/resolve/main/", f"{folder[1:]}/" if folder else ""
            )
        ]
        self._reply(200, json.dumps(tree if is_tree else {"id": repo}).encode())

    def _send(self, path):
        web, status = self.server, 200
        data = web.files[path]
        headers = {"ETag": _etag(data)} if web.etags else {}
        if self.headers.get("If-Match", _etag(data)) != _etag(data):
            error = b"<Error><Code>PreconditionFailed</Code><Message>At least one of the "
            return self._reply(412, error + b"pre-conditions did not hold</Message></Error>")
        part = slice(None)
        if web.ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        ):
            part, status = slice(int(asked[1]), min(int(asked[2] or 1e15) + 1, len(data))), 206
            headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{len(data)}"
        body = data[part]
        if web.gzip:
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"
        framings = {
            "length": {"Content-Length": len(body)},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {"Connection": "close"},
        }
        change = None
        if self.command == "GET":  # now, as the next test may begin once the client has its reply
            change, web.half_way = web.half_way, None
        self._begin(status, headers | framings[web.framing])
        if self.command == "HEAD":
            return None
        if path in web.cut:
            self.close_connection = True
            return self._write(body[: max(0, web.cut[path] - (part.start or 0))])
        self._write(body[: len(body) // 2])
        if change:  # as to a file that is written in place
            change()
            body = web.files[path][part]
        self._write(body[len(body) // 2 :])
        if web.framing == "chunked":
            self.wfile.write(b"0\r\n\r\n")
        return None

    def _write(self, data):
        is_chunk = data and self.server.framing == "chunked"
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunk else data)
