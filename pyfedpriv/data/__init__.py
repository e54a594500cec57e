"""Examples with their targets, labelled sets and their partitions. It knows nothing of chips."""
