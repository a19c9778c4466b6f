"""What several test files share, beyond servers and connections."""
