"""From GDS and OASIS files to masks."""
