"""Evidence and recordings. They attach to a cache from outside and never change it."""
