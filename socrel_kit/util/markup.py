"""Paragraphs and tables as Markdown or LaTeX, in which a user's names stay text."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Code(NamedTuple):
    """Text in a fixed-width font, after some ordinary words."""

    text: str
    prefix: str = ""


Text = str | Code
Table = dict[Text, Sequence[Text]]  # each column's cells, by its title
Block = str | Table

LATEX = {x: f"\\{x}" for x in "&%$#_{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\`{}"}
LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}"}  # or the \\ before them would take them


def markdown_text(x: Text) -> str:
    if isinstance(x, str):  # a * between spaces and a _ inside a word are not markup
        special = r"[\\`|<>\[\]&$~]|^\*|\*(?=\S)|(?<=\S)\*|(?<!\w)_|_(?!\w)"
        return re.sub(special, r"\\\g<0>", " ".join(x.split()))
    text = " ".join(x.text.split()).replace("|", "\\|")
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " if longest else ""
    return f"{x.prefix}{fence}{space}{text}{space}{fence}"


def markdown_table(columns: Table) -> str:
    lines: list[Sequence[Text]] = [list(columns), ["---"] * len(columns), *zip(*columns.values())]
    return "\n".join("| " + " | ".join(map(markdown_text, line)) + " |" for line in lines)


def to_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(
        markdown_text(x) if isinstance(x, str) else markdown_table(x) for x in blocks
    )


def latex_text(x: Text) -> str:
    if isinstance(x, Code):
        return f"{x.prefix}\\texttt{{{latex_text(x.text)}}}"
    return " ".join(x.split()).translate(str.maketrans(LATEX)).replace("--", "-{}-")


def latex_table(columns: Table) -> str:
    header, *rows = (
        " & ".join(map(latex_text, line)) + r" \\"
        for line in [list(columns), *zip(*columns.values())]
    )
    begin = f"\\begin{{tabular}}{{{'l' * len(columns)}}}"
    return "\n".join([begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"])


def to_latex(blocks: Sequence[Block]) -> str:
    return "\n\n".join(latex_text(x) if isinstance(x, str) else latex_table(x) for x in blocks)
