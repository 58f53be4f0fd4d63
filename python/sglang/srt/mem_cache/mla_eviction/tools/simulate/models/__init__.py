"""SGLang looks for model classes here, in place of importing all of its own."""
