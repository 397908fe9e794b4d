# Values for the chart that route to the engines in deploy/engines. Keep the models that you run.
tokenizers:
  volume:
    persistentVolumeClaim: {claimName: models}
config:
  models:
    - name: qwen3-8b
      tokenizer: /models/Qwen3-8B
      kubernetes: {selector: app=qwen3-8b}
    - name: deepseek-v4
      tokenizer: /models/deepseek-v4
      kubernetes: {selector: app=deepseek-v4}
    - name: qwen3-32b
      tokenizer: /models/Qwen3-32B
      kubernetes: {selector: app=qwen3-32b}
