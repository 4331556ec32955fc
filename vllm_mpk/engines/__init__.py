"""Adapters to engines. Only an adapter imports its engine."""
