"""`check` and `build` for SGLang, which trace on the meta device."""
