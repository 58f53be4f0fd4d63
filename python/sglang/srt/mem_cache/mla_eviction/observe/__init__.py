"""The savings metrics and recordings, which only follow a cache's events."""
