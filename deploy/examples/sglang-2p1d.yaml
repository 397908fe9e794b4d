# yaml-language-server: $schema=../config.schema.json
#
# SGLang with two prefill instances and one decode instance. Each has 16 ranks on two machines, started with
# --node-rank 0 and 1 as:
#
#   python -m sglang.launch_server --model-path /models/deepseek-v4 --served-model-name deepseek-v4 \
#     --host 0.0.0.0 --port 8000 --nnodes 2 --node-rank N --dist-init-addr FIRST_MACHINE:5000 \
#     --tp-size 16 --dp-size 16 --enable-dp-attention --enable-metrics --enable-cache-report \
#     --disaggregation-mode prefill \
#     --kv-events-config '{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}'
#
# The decode instance takes --disaggregation-mode decode, and needs no events.
listen: {host: 0.0.0.0, port: 8080, processes: 4}
models:
  - name: deepseek-v4
    tokenizer: /models/deepseek-v4
    instances:
      - url: http://prefill-0a:8000
        engine: sglang
        role: prefill
        dp_size: 16
        kv_events:
          endpoint: tcp://*:5557
          replay_endpoint: tcp://*:6667
          # A rank publishes on its own machine, at the base port plus its number: rank 8 on prefill-0b:5565.
          ranks:
            - {first: 8, last: 15, host: prefill-0b}
      - url: http://prefill-1a:8000
        engine: sglang
        role: prefill
        dp_size: 16
        kv_events:
          endpoint: tcp://*:5557
          replay_endpoint: tcp://*:6667
          ranks:
            - {first: 8, last: 15, host: prefill-1b}
      - url: http://decode-0a:8000
        engine: sglang
        role: decode
        dp_size: 16
        kv_events: {enabled: false}
