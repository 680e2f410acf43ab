"""Bounded, retryable clean-up in plain asyncio. Only the standard library is imported here."""
