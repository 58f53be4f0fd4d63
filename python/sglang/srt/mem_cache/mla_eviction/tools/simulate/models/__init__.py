"""SGLang looks for model classes here, instead of importing all of its own models."""
