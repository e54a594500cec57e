from installations import installation, scratch  # noqa: F401
