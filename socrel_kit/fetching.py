"""One file from the web, checked against its checksum."""

from pathlib import Path

from socrel_kit.errors import UserError


def fetch(address: str, checksum: str, path: Path, progress: bool = True) -> None:
    """A file that is there with this checksum is kept. The path never holds half a download."""
    import pooch  # slow to import, so only when it is needed

    try:
        pooch.retrieve(address, checksum, path.name, path.parent, progressbar=progress)
    except (OSError, ValueError) as error:
        raise UserError(
            f"could not fetch {address}: {str(error)[:200]}\nRun the command again, or download "
            f"the file by hand and save it as {path}."
        ) from None
