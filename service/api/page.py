"""The files of the console and of /docs. They need no token, so they hold nothing of the store."""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

router = APIRouter()

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, text can never become markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Read once and looked up by name, so that no request's text reaches the file system."""
    return {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in Path(__file__).with_name("console").iterdir()
        if path.suffix in _MEDIA_TYPES
    }


@router.get("/console/{file}", include_in_schema=False)
async def get_console_file(file: str) -> Response:
    if file not in _files():
        raise HTTPException(404, "the console has no such file")
    content, media_type = _files()[file]
    return Response(content, headers=_HEADERS, media_type=media_type)


@router.get("/", include_in_schema=False)
async def get_console() -> Response:
    return await get_console_file("index.html")


@router.get("/docs", include_in_schema=False)
async def get_docs() -> Response:
    return await get_console_file("docs.html")
