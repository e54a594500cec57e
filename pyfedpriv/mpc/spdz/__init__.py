"""Running our program on MP-SPDZ's parties, and talking to them."""
