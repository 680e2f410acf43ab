"""Settings, time limits, logs, spans and metrics."""
