# yaml-language-server: $schema=../config.schema.json
#
# vllm-ascend with one prefill and one decode machine, each with two ranks of four NPUs. Prefill is started as:
#
#   vllm serve /models/Qwen3-32B --served-model-name qwen3-32b --data-parallel-size 2 --tensor-parallel-size 4 \
#     --enable-prefix-caching --enable-prompt-tokens-details \
#     --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:6667"}' \
#     --kv-transfer-config '{"kv_connector":"MooncakeConnectorV1","kv_role":"kv_producer","kv_port":30000,
#       "kv_connector_extra_config":{"prefill":{"dp_size":2,"tp_size":4},"decode":{"dp_size":2,"tp_size":4}}}'
#
# Decode takes "kv_role":"kv_consumer", and needs no events.
listen: {host: 0.0.0.0, port: 8080, processes: 2}
models:
  - name: qwen3-32b
    tokenizer: /models/Qwen3-32B
    instances:
      # vLLM tells its role and connector only in development mode, so they are named here.
      # With MooncakeLayerwiseConnector, both take handoff: ascend_layerwise.
      - url: http://prefill-0:8000
        role: prefill
        handoff: ascend_pull
        kv_events: {endpoint: "tcp://*:5557", replay_endpoint: "tcp://*:6667"}
      - url: http://decode-0:8000
        role: decode
        handoff: ascend_pull
        kv_events: {enabled: false}
