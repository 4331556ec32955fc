"""Adapters to serving engines. Nothing outside this package imports an engine."""
