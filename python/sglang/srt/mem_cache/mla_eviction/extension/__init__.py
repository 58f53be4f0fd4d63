"""Extension points that SGLang 1.0.1 lacks. They do not import the eviction code."""
