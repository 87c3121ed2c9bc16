"""Photos and annotations: reading, checking, splitting, augmenting and batching them."""
