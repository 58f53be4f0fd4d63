"""A token's bytes and prefill FLOPs, and what each tier of the cache holds."""
