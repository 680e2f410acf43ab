"""Bounded, retryable clean-up in plain asyncio. Nothing here imports livekit."""
