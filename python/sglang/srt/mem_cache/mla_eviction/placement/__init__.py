"""Chooses the data-parallel rank of each request.

`placer` decides, and imports neither SGLang nor torch. `dispatcher` runs it in SGLang's
data-parallel controller, and `rank_side` is its small part in each scheduler.
"""

PLACEMENT_KEY = "mla_eviction_placement"
# In what a scheduler tells the controller as it starts.
CAPACITY_KEY = "mla_eviction_capacity_tokens"
