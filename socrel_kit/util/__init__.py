"""General utilities: errors, files, figures, devices, distributed training, hashing and flags."""
