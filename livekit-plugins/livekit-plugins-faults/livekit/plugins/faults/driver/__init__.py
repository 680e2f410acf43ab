"""Holds a whole call with an application, offline. `Call` is its only public name."""
