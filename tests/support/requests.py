"""What the tests of HTTP share: bodies, problem documents, and requests that are cut short."""

import io
import socket

import httpx
import numpy as np


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def problem(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json().keys() == {"type", "title", "status", "detail"}
    assert response.json()["status"] == status
    return response.json()["detail"]


def begin(service, method, path, body=b"", sent=None):
    """A connection that has sent a request, or only so many bytes of its body."""
    url = httpx.URL(service.url)
    connection = socket.create_connection((url.host, url.port), timeout=60)
    head = (
        f"{method} {path} HTTP/1.1\r\nHost: x\r\n"
        f"Authorization: Bearer {service.token}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body[:sent])
    return connection


def status_of(connection):
    return int(connection.recv(12, socket.MSG_WAITALL)[9:])
