"""The scheduler's side of admission. The decision is in `policy/admission`."""
