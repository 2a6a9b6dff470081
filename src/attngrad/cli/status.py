"""The exit statuses that all commands share."""

FINE, NEGATIVE_VERDICT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
