"""`npu-worker` on a real model, against transformers, vLLM and round robin in the same run."""
