"""Stand-in engines on real sockets, and a harness that runs `serve` in front of them.

    with Vllm(smol_tokenizer, dp_size=2) as engine, Coordinator(models=[model_of(engine)]) as coordinator:
        coordinator.wait_serving(engine)
        engine.script(Fault(status=500))
        reply = coordinator.post("/v1/completions", {"model": engine.model, "prompt": "Hi"})

| Module | What it holds |
|---|---|
| `vllm`, `sglang` | `Vllm` and `Sglang`: discovery, pinning and errors as in a given release |
| `engine` | What they share: options, faults, the record of requests |
| `handoffs` | The four prefill/decode hand-offs |
| `serving` | `Coordinator` |
| `client` | Requests and replies in each API |
| `traffic` | Background load whose every reply is checked |
| `namespace` | Confinement for checks that listen on every interface |
| `waiting` | `eventually`, and `PATIENCE_SECONDS` for timeouts that are meant to run out |
"""
