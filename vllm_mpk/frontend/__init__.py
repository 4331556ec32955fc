"""From a loaded `nn.Module` to an operator graph, by pattern rules."""
