"""Fixes for the fallback adapters."""
