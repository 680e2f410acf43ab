"""Fixes for the fallback adapters. What they share is in `providers`."""
