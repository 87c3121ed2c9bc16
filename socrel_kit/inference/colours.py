"""Each person's colour, by a name that the text can use too. They repeat after twelve people."""

COLOURS = {
    "red": "#e02020", "blue": "#1f5fe0", "yellow": "#ffd800", "green": "#12963c",
    "purple": "#8a2be2", "orange": "#ff8a00", "cyan": "#27dce8", "pink": "#ff8fc8",
    "lime": "#a8f020", "brown": "#8b5020", "white": "#ffffff", "black": "#101010",
}  # fmt: skip
DARK = {"red", "blue", "green", "purple", "brown", "black"}


def colour_name(person: int) -> str:
    return list(COLOURS)[person % len(COLOURS)]


def fill_colour(person: int) -> str:
    return COLOURS[colour_name(person)]


def text_colour(person: int) -> str:
    return "white" if colour_name(person) in DARK else "black"
