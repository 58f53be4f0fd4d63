"""The extension points that SGLang 1.0.1 lacks. They know nothing of MLA or of us."""
