"""Waiting, stopping and looking at tasks. Only the standard library is imported here."""
