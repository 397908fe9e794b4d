"""A real Envoy in front of `serve` and its stand-in engines."""

import copy

from bench import envoy
from coordinator.demo.launch import free_ports, local_url
from tests.deploy.programs import program
from tests.support.client import Call

SUBSET = "x-test-subset"
"""A header that Envoy turns into the subset hint, as a gateway's own filters would."""

_HINT_FILTER = {
    "name": "envoy.filters.http.header_to_metadata",
    "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config",
        "request_rules": [
            {
                "header": SUBSET,
                "on_header_present": {
                    "metadata_namespace": "envoy.lb.subset_hint",
                    "key": "x-gateway-destination-endpoint-subset",
                },
            }
        ],
    },
}


def _manager(listener):
    return listener["filter_chains"][0]["filters"][0]["typed_config"]


def _http_filters(listener):
    return _manager(listener)["http_filters"]


class Gateway:
    """The guide's config, with a listener whose ext_proc filter is set up wrongly, and one that takes trailers."""

    def __init__(self, picker_port, engines):
        program("envoy")
        port, wrong_port = free_ports(), free_ports()
        self.url, self.misconfigured_url = local_url(port), local_url(wrong_port)
        self._config = envoy.settings(port, picker_port, [engine.port for engine in engines])
        listeners = self._config["static_resources"]["listeners"]
        listeners.append(wrong := copy.deepcopy(listeners[0]))
        wrong["address"]["socket_address"]["port_value"] = wrong_port
        _http_filters(wrong)[0]["typed_config"]["processing_mode"]["request_body_mode"] = "BUFFERED"
        _http_filters(listeners[0]).insert(0, _HINT_FILTER)
        listeners.append(trailing := copy.deepcopy(listeners[0]))
        trailing["address"]["socket_address"]["port_value"] = self.trailers_port = free_ports()
        _manager(trailing)["http_protocol_options"] = {"enable_trailers": True}
        # On a route that retries, Envoy 1.40 sends the body of a request with trailers twice.
        del _manager(trailing)["route_config"]["virtual_hosts"][0]["routes"][0]["route"]["retry_policy"]
        self._calls = []

    def __enter__(self):
        self._server = envoy.launch(self._config)
        return self

    def __exit__(self, *_):
        self._server.stop(1)

    def open(self, path, body, headers=None, method="POST", among=None):
        hint = {} if among is None else {SUBSET: ",".join(engine.id for engine in among)}
        self._calls.append(call := Call(self.url, path, body, (headers or {}) | hint, method=method))
        return call

    def post(self, *arguments, **options):
        return self.open(*arguments, **options).finish()

    def leave_all(self):
        while self._calls:
            self._calls.pop().leave()
