"""What the flag adds to SGLang's storage backends."""
