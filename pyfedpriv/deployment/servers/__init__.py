"""What runs on each of the three servers, around its MP-SPDZ party."""
