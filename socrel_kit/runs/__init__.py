"""Run folders: writing, reading and migrating them, and planning several at once."""
