"""Model and state files."""
