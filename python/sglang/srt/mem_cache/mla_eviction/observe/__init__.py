"""The savings metrics and traffic recording, which only listen to a cache's events."""
