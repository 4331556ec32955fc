"""What tasks compute. Each body here has a CUDA twin of the same name in csrc/ops/."""
