"""Reads the prefill speeds that a running coordinator exports at `GET /speeds`."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

SPEEDS_VERSION = 1

Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class SpeedsError(ValueError):
    """A file of speeds cannot be read."""


class Speed(Struct, frozen=True):
    """A rank whose prefill takes `a + b * new + c * new * (total + cached)` seconds."""

    a: Seconds
    b: Seconds
    c: Seconds


class _Version(Struct):
    version: int


class _Speeds(Struct):
    ranks: list[Speed]


def read_speeds(path: Path) -> list[Speed]:
    try:
        # Given bytes, json finds the encoding itself, with or without a byte order mark.
        document = json.loads(path.read_bytes())
        if (version := msgspec.convert(document, _Version).version) > SPEEDS_VERSION:
            raise ValueError(f"version {version} is newer than this release reads ({SPEEDS_VERSION})")
        ranks = msgspec.convert(document, _Speeds, strict=False).ranks
    except OSError as error:
        raise SpeedsError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SpeedsError(f"{path}: {error}; expected the reply to GET /speeds on the admin port") from None
    if not ranks:
        raise SpeedsError(f"{path}: no rank's speed had been learnt; export it again after some traffic")
    return ranks
