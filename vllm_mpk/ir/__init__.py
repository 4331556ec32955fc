"""The operator graph: what the front end builds and the compiler reads."""
