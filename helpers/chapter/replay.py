"""What a record says of its run. The build fills these in; in a live notebook they are empty."""

from typing import Any

claims: dict[str, dict[str, Any]] = {}  # by id
environment: dict[str, Any] = {}
