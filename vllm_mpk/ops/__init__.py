"""The operators. Each has one file here, and a CUDA file of the same stem in csrc/ops.

A file follows its operator from top to bottom: the graph node, the rules that trace it, the
lowering to a task body, and that body with its regions and its PyTorch reference. `body` and
`registry` define what such a file may declare, and docs/operators.md works through an example.
"""
