"""PPFLex across hosts: three servers, a coordinator, and clients that keep their data."""
