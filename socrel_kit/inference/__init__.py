"""From a model's probabilities for one photo to groups, text, drawings and rows to label."""
