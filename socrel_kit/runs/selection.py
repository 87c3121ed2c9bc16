"""Which of a dataset's photos a run trains on, and which it is scored on."""

from dataclasses import replace

from socrel_kit import models
from socrel_kit.data.scenes import Data
from socrel_kit.data.splits import as_cross_validated, with_limit
from socrel_kit.runs.parent import Parent
from socrel_kit.settings import Config
from socrel_kit.util.errors import UserError


def select_photos(data: Data, config: Config, parent: Parent | None) -> Data:
    """A small table is cross-validated if the model is quick to fit, which is when it takes no
    gradient steps. No photo that the parent has seen is scored. The argument is not modified."""
    if data.is_small and not models.recipe_of(config.model).cls.takes_steps(config):
        data = as_cross_validated(data)
    else:
        data = with_limit(data, config.limit)
    if parent is None:
        return data
    val, test = (parent.seen.unseen(data.splits[split]) for split in ("val", "test"))
    if not test:
        raise UserError(
            f"{parent.name} has already seen every photo that this run would be scored on. Add "
            "photos that are new to it, or start from another model."
        )
    splits = data.splits | {"val": val or data.splits["val"], "test": test}
    seen = {split: len(data.splits[split]) - len(splits[split]) for split in splits}
    return replace(data, splits=splits, seen=seen)
