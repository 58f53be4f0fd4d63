"""What --enable-mla-aware-eviction adds to SGLang's storage backends."""
