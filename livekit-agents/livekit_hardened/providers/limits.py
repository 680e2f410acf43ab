"""The failover fixes' limits, each with its reason."""

# How often a silent request is looked at: is it receiving, or is the event loop blocked.
LOOKS_PER_TIMEOUT = 5
# In seconds, for a request that has no timeout.
LONGEST_LOOK = 2.0
# More often when it is overdue, and waits for another provider to be free.
JOIN_CHECK = 0.25
# Never more often than this, however short the hedge delay.
LEAST_LOOK = 0.05
# A timer may fire a rounding error early.
TIMER_ERROR = 1e-6
# A provider is not asked again until a timer comes less late than this.
BLOCKED = 0.1
# A check that comes later than this means that the event loop was blocked.
LATE_CHECK = 0.02
# However long a provider was silent in earlier requests, a new one gets this long alone. A pause in
# mid-output that is shorter than this is no silence.
LEAST_WAIT = 1.0

# An LLM plugin yields nothing while a model reasons or spells out a tool call. As long as a
# connection is receiving, it gets this many timeouts before the next provider is asked.
RECEIVING_TIMEOUTS = 6
# A step of a tool chain stays with its model until that has been silent for this many timeouts.
CHAIN_TIMEOUTS = 6
# A repeatable request that receives nothing for this many timeouts fails. Stock waits for ever.
LAST_TIMEOUT = 12
# A provider that is overtaken this many times in a row is marked down.
LOSSES = 3
# Empty chunks held back for one provider. One that sends more is taken to be answering.
HELD_OUTPUTS = 10_000

# How long failover waits for a failed stream or socket to close before leaving it to do so alone.
FAILED_CLOSE_WAIT = 0.05
# It is then cancelled after this long, which is what upstream allows a whole session in a job.
BACKGROUND_CLOSE = 60.0
# Longer for a failed realtime session, since a provider may limit how many are open at once.
REALTIME_CLOSE_WAIT = 1.0
# Upstream's default connection timeout; its realtime adapter takes none.
REALTIME_START = 10.0
