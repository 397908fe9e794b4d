"""The admin port: metrics, probes, membership, explanations and the status page."""
