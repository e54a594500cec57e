"""What runs on a client's host: its training, its checks on the coordinator, its budget and its upload."""
