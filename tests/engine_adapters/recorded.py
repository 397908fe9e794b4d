"""What `python -m bench.renderers --record` found."""

import json

from bench.renderers.__main__ import RECORDED, RECORDED_REQUESTS, REFUSED
from bench.renderers.requests import requests

RELEASES = json.loads(RECORDED.read_bytes())


def accepted_requests(release, model):
    """The position, route, body and digest of ids of each request that the engine rendered."""
    cases = zip(requests(RECORDED_REQUESTS, RELEASES[release]["seed"]), RELEASES[release][model].split(), strict=True)
    accepted = [(at, route, body, found) for at, ((route, body), found) in enumerate(cases) if found != REFUSED]
    assert len(accepted) >= 10
    return accepted
