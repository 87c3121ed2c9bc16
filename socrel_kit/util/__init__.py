"""General utilities: errors, files, HTTP, devices, distributed training, hashing and flags."""
