"""Adapters to serving engines, and what they share. Only an adapter imports its engine."""
