"""The plan: its schema, its files, and the store of corrections that is applied to it."""
