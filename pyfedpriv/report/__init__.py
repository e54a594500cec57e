"""Pictures and files for people to read."""
