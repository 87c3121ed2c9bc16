"""Everything that the scripts need, other than the papers' mathematics in socrel.py."""

import os

# On Linux, PyTorch then puts large tensors in huge pages, and spends far less time on page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
