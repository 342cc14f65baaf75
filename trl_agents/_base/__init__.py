"""What every layer shares: errors and random keys."""
