"""Each person's colour, by a name that the text can use too. After twelve they repeat, so the
number always goes with the colour."""

COLOURS = {
    "red": "#e02020", "blue": "#1f5fe0", "yellow": "#ffd800", "green": "#12963c",
    "purple": "#8a2be2", "orange": "#ff8a00", "cyan": "#27dce8", "pink": "#ff8fc8",
    "lime": "#a8f020", "brown": "#8b5020", "white": "#ffffff", "black": "#101010",
}  # fmt: skip
DARK = {"red", "blue", "green", "purple", "brown", "black"}


def colour_name(person: int) -> str:
    return list(COLOURS)[person % len(COLOURS)]


def colour(person: int) -> str:
    return COLOURS[colour_name(person)]


def ink(person: int) -> str:
    """For writing on a person's colour."""
    return "white" if colour_name(person) in DARK else "black"
