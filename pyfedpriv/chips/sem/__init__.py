"""From masks to SEM images."""
