"""The operator graph, and the symbolic values that it is built from.

Everything else imports this package, and it knows no particular operator: those are in `ops`.
"""
