"""What an engine's adapter does to its supervisor before serving: compile, check, then time."""
