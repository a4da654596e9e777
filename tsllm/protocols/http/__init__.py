"""What every protocol shares: bodies, fields, errors, limits and replies."""
