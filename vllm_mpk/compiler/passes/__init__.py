"""The passes, one a file. `compile_program` gives their order."""
