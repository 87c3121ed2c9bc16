"""Lets a solved notebook run from this folder, by importing the real `lesson` in its own place."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
del sys.modules["lesson"]
importlib.import_module("lesson")
