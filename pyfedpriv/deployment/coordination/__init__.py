"""What runs on the coordinator's host, which starts rounds and sees only their means."""
