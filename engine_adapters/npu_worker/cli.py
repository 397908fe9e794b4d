"""The `npu-worker` command."""

import argparse
import ipaddress
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import fields, replace

from engine_adapters.discovery.addresses import EVENTS_PORT, REPLAY_PORT
from engine_adapters.log_levels import LOG_LEVELS, log_level
from engine_adapters.npu_worker.core.cost import ZERO_COST, CostModel
from engine_adapters.npu_worker.request import SetupError
from engine_adapters.npu_worker.settings import Settings

Number = TypeVar("Number", int, float)

_DEFAULT = Settings(model="")
_COST_HELP = {
    "prefill_base_seconds": "a, in a prompt's a + b * new + c * new * (total + cached)",
    "prefill_token_seconds": "b",
    "prefill_attention_seconds": "c",
    "prefill_step_seconds": "for a step in which anything prefills",
    "decode_step_seconds": "for a step in which anything decodes",
    "decode_sequence_seconds": "added for each sequence that decodes",
    "decode_context_seconds": "added for each token that the decoding sequences attend to",
    "transfer_token_seconds": "to move one token's KV",
}


def _bounded(kind: Callable[[str], Number], least: float, most: float, what: str) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse


_count = _bounded(int, 1, 2**31, "a whole number from 1")
_count_or_zero = _bounded(int, 0, 2**31, "a whole number from 0")
_port = _bounded(int, 0, 65535, "a port")
_seconds = _bounded(float, 0, sys.float_info.max, "a number of seconds")
_positive = _bounded(float, math.ulp(0), sys.float_info.max, "a number above 0")


def _key(text: str) -> str:
    """A key from a file often ends in a line break, which no header can carry. A blank one still admits nobody."""
    return text.strip() or text


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="npu-worker", description="An LLM engine with vLLM's API and KV events.")
    parser.set_defaults(**{field.name: getattr(_DEFAULT, field.name) for field in fields(Settings)})

    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME_OR_DIR")
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients send as `model` (default: --model)")
    add("--tokenizer", metavar="NAME_OR_DIR", help="default: --model")
    add("--chat-template", metavar="FILE")
    add("--backend", choices=["torch", "mindie", "timed"], help="default: %(default)s")
    add("--device", help="auto, npu, cuda or cpu; with npu:K or cuda:K, rank r takes device K + r")
    add("--dtype", choices=["auto", "float32", "float16", "bfloat16"], help="auto: float32 on cpu, else the model's")
    add("--max-model-len", type=_count, metavar="TOKENS", help="default: the model's; 131072 on timed")
    add("--threads", type=_count, metavar="N", help="CPU threads a rank (default: the cores, shared out)")
    add("--mindie-config", metavar="FILE")

    add = parser.add_argument_group("ranks").add_argument
    add("--dp-size", type=_count, metavar="N", help="ranks behind the port (default: %(default)s)")
    add("--block-size", type=_count, metavar="TOKENS", help="default: %(default)s")
    add("--num-blocks", type=_count, metavar="N", help="blocks a rank (default: by free memory)")
    add("--host-blocks", type=_count_or_zero, metavar="N", help="host memory for evicted and swapped blocks")
    add("--max-num-seqs", type=_count, metavar="N", help="requests in a batch (default: %(default)s)")
    add("--max-num-batched-tokens", type=_count, metavar="N", help="tokens in a batch (default: 8192; 512 on cpu)")
    add("--max-queued", type=_count, metavar="N", help="waiting requests a rank, then 429 (default: %(default)s)")
    add("--serial-prefill", action="store_true", help="prefill one prompt at a time, in arrival order")
    shared_help = "the most tokens of a batch for one prompt while there are others (default: 0, no limit)"
    add("--long-prefill-token-threshold", type=_count_or_zero, metavar="N", help=shared_help)

    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1")
    add("--port", type=_port, help="default: 8000; none with --coordinator")
    add("--api-key", type=_key, default=os.environ.get("NPU_WORKER_API_KEY"), help="or set NPU_WORKER_API_KEY")
    port_help = "plus the rank; 0: any (default: %(default)s)"
    add("--kv-events-port", type=_port, default=EVENTS_PORT, metavar="PORT", help=port_help)
    add("--kv-replay-port", type=_port, default=REPLAY_PORT, metavar="PORT", help=port_help)
    add("--kv-replay-batches", type=_count_or_zero, default=10_000, metavar="N", help="kept for replay; 0: no replay")
    add("--no-kv-events", action="store_true")
    add("--coordinator", metavar="URL", help="dial out to this coordinator instead of listening")
    add("--drain-seconds", type=_seconds, default=5.0, metavar="S", help="for open requests after SIGTERM (default: 5)")
    add("--log-level", choices=LOG_LEVELS, default="info", type=log_level)

    add = parser.add_argument_group("prefill and decode").add_argument
    add("--role", choices=["mixed", "prefill", "decode"], help="default: %(default)s")
    add("--handoff", choices=["pull", "push"], help="the flow that the coordinator is told to use (default: pull)")
    add("--kv-transfer-config", metavar="JSON", help='such as {"transport": "tcp", "host": "10.0.0.5", "port": 5600}')
    add("--kv-lease-seconds", type=_positive, metavar="S", help="how long KV waits for its peer (default: %(default)s)")
    add(
        "--callback-network",
        type=ipaddress.ip_network,
        action="append",
        default=[],
        metavar="CIDR",
        help="where a push callback may go, besides back to the request's sender",
    )

    add = parser.add_argument_group("timed back end").add_argument
    for name, meaning in _COST_HELP.items():
        default = getattr(CostModel(), name)
        add(f"--{name.replace('_', '-')}", type=_seconds, metavar="S", help=f"{meaning} (default: {default:g})")
    add("--zero-cost", action="store_true", help="every cost that is not given is 0")
    add("--token-rate", type=_positive, metavar="R", help="tokens a second for each stream; implies --zero-cost")
    add("--speed", type=_positive, metavar="X", help="run X times faster than the costs say")
    add("--steps-per-token", type=_count, metavar="N", help="decode steps for each token, where one stands for N")
    add("--instances", type=_count, default=1, metavar="N", help="independent engines, on consecutive ports")
    return parser


def settings_from(arguments: argparse.Namespace) -> Settings:
    cost = ZERO_COST if arguments.zero_cost or arguments.token_rate else CostModel()
    if arguments.token_rate:
        cost = replace(cost, decode_step_seconds=1 / arguments.token_rate)
    given = {name: value for name in _COST_HELP if (value := getattr(arguments, name)) is not None}
    values = {field.name: getattr(arguments, field.name) for field in fields(Settings)}
    return replace(Settings(**values), cost=replace(cost, **given))


def main(argv: list[str] | None = None) -> None:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.instances > 1 and (arguments.backend != "timed" or arguments.coordinator):
        parser.error("--instances needs --backend timed, and no --coordinator")
    logging.basicConfig(format="%(asctime)s %(levelname)s npu-worker: %(message)s")
    logging.getLogger("engine_adapters").setLevel(arguments.log_level.upper())

    import uvloop

    from engine_adapters.npu_worker.serving import serve

    try:
        uvloop.run(serve(settings_from(arguments), arguments))
    except SetupError as error:
        parser.exit(2, f"npu-worker: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
