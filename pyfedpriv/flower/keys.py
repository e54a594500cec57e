"""The names of our records in a Flower message."""

ORDER = "pyfedpriv"  # It holds JSON.
GUIDANCE = "pyfedpriv-guidance"
