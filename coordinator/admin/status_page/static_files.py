"""The page's files, which hold no data and need no key."""

from importlib.resources import files

from fastapi import APIRouter, Response

_SCRIPTS = ("elements", "chart", "misses", "sharing", "ranks", "requests")
FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
    **{f"/status-{name}.js": (f"status-{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_files(routes: APIRouter) -> None:
    for path, (name, media_type) in FILES.items():
        _add_file(routes, path, files(__package__).joinpath(name).read_bytes(), media_type)


def _add_file(routes: APIRouter, path: str, content: bytes, media_type: str) -> None:
    @routes.get(path, include_in_schema=False)
    async def serve_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
