"""A sweep's defaults, apart from it so that the command's help loads none of it."""

CANDIDATES = 48
TIMEOUT_SECONDS = 20.0
