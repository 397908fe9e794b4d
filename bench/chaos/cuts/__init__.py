"""Cuts streams with reasoning and tool calls after each of their events, and reads them with the official SDKs."""
