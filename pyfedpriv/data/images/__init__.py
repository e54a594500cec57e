"""Reading pictures, masks and pairs of them from the files that people have."""
