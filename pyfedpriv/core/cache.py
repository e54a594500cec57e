"""The folder for work that can be done again: shadow rounds, and which engine won a race."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(purpose: str) -> Path:
    """It need not exist yet. `PYFEDPRIV_CACHE` names another place than the system's for a user's caches."""
    return Path(os.environ.get("PYFEDPRIV_CACHE") or user_cache_path("pyfedpriv")) / purpose
