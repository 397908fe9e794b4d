"""`kv-coordinator doctor`. Exit status: 0 if affinity works, 1 if it would not, 2 if it could not be examined."""

import argparse
import os
import sys

import httpx
import msgspec
import uvloop

from coordinator.config.errors import ConfigError
from coordinator.config.flags import add_config_arguments, config_from_args
from coordinator.config.urls import url_fault
from coordinator.doctor.findings import Report, as_text
from coordinator.doctor.private import examine_privately
from engine_adapters.tls import client_context

KEY_VARIABLE = "KV_COORDINATOR_ADMIN_KEY"
REMOTE_SECONDS = 1800.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--coordinator",
        metavar="URL",
        help=f"examine the fleet of this admin port; its key is read from {KEY_VARIABLE}",
    )
    parser.add_argument("--ca-file", metavar="FILE", help="to verify the certificate of --coordinator")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--strict", action="store_true", help="exit 1 on warnings too")


def run(args: argparse.Namespace) -> int:
    if bool(args.coordinator) == bool(args.config or args.engine or args.prefill or args.decode):
        raise ConfigError("doctor: give either --config FILE or --engine URL, or else --coordinator URL")
    try:
        if args.coordinator:
            report = _ask(args.coordinator, args.ca_file)
        else:
            report = uvloop.run(examine_privately(config_from_args(args)))
    except OSError as error:
        print(f"doctor: {error}", file=sys.stderr)
        return 2
    print(msgspec.json.format(msgspec.json.encode(report)).decode() if args.json else as_text(report))
    return int(not report.ok or (args.strict and report.count("warning") > 0))


def _ask(url: str, ca_file: str | None) -> Report:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key.isascii() or not key.isprintable():
        raise OSError(f"{KEY_VARIABLE} must be printable ASCII")
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    if fault := url_fault(url, key_setting=KEY_VARIABLE):
        raise OSError(f"--coordinator: {fault}")
    try:
        authorities = client_context(ca_file)
    except OSError:
        raise OSError(f"--ca-file: cannot read a PEM certificate from {ca_file}") from None
    try:
        reply = httpx.post(
            f"{url}/doctor",
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(REMOTE_SECONDS, connect=10),
            verify=authorities,
            trust_env=False,
        )
        if reply.status_code == 200:
            return msgspec.json.decode(reply.content, type=Report)
    except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
        raise OSError(f"no report from {url}: {error}") from None
    advice = {401: f"set {KEY_VARIABLE}", 404: "is this the admin port?", 409: "an examination is already running"}
    raise OSError(f"{url} answered {reply.status_code}; {advice.get(reply.status_code, reply.reason_phrase)}")
