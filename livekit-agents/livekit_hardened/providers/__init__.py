"""Attempts, health and probes, shared by the fallback adapters."""
