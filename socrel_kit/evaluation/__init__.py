"""Metrics and their intervals, and the reports of --eval, --compare and --table."""
