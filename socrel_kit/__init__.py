"""Everything that the scripts need, other than the papers' mathematics in socrel.py."""
