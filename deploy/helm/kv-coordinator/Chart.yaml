apiVersion: v2
name: kv-coordinator
description: Sends each LLM request to the data-parallel rank that holds its KV cache
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
