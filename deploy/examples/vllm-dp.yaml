# yaml-language-server: $schema=../config.schema.json
#
# Two vLLM servers with eight data-parallel ranks each, both started as:
#
#   vllm serve /models/Qwen3-8B --served-model-name qwen3-8b --data-parallel-size 8 \
#     --enable-prefix-caching --enable-prompt-tokens-details \
#     --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'
listen: {host: 0.0.0.0, port: 8080, processes: 2}
models:
  - name: qwen3-8b
    tokenizer: /models/Qwen3-8B
    instances:
      # From vLLM 0.31 the url is enough. Older releases do not tell their event ports.
      - url: http://gpu-0:8000
        kv_events: &events {endpoint: "tcp://*:5557", replay_endpoint: "tcp://*:6667"}
      - url: http://gpu-1:8000
        kv_events: *events
