"""What a federated model update gives away, and what stops it."""
