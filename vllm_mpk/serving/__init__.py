"""What every serving engine gets: path choice, status, the switch and metrics."""
