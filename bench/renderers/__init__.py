"""Compares our prompts with those of the real vLLM's and SGLang's own renderers, imported without a server."""
