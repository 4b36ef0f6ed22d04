"""Executors: they serve tools, and see one call at a time, never a history or a model's key."""
