"""Pretrained networks: the backbones, their feature cache, the detector and the corpora."""
