"""Traces a loaded `nn.Module`, and reads the trace into an operator graph by the rules of `ops`."""
