"""What the `mmdata` command finds out, as values that JSON can hold. Nothing here prints."""

from typing import Any

Report = dict[str, Any]
