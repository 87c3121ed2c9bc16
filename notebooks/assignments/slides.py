"""The saved notebooks as slides, so that no second copy of the course exists."""

import copy
import re
from pathlib import Path

import nbformat
from nbconvert import SlidesExporter

from socrel_kit.util import files
from socrel_kit.util.errors import UserError

COURSE = Path(__file__).resolve().parents[1]
MARK = f"<!-- {files.CREATOR_TAG} -->\n"
STYLE = """<style>
.reveal .slides section { max-height: 720px; overflow-y: auto }
.reveal .highlight pre { font-size: 17px }
.reveal .jp-RenderedImage img { height: auto; max-height: 600px; width: 90%; object-fit: contain }
</style>"""
MATHJAX = "https://cdnjs.cloudflare.com/ajax/libs/mathjax/2.7.7/MathJax.js?config=TeX-AMS_CHTML"


def pieces(text: str) -> list[str]:
    """A cell's text in slides: a new one at each heading, or when the last is full."""
    slides = [""]
    for paragraph in text.split("\n\n"):
        if "[Contents](README.md)" in paragraph:
            continue
        is_full = len(slides[-1]) > 200 and len(slides[-1] + paragraph) > 900
        stands_alone = len(paragraph) > 150 and not paragraph.startswith(("$$", "*["))
        if paragraph.startswith("#") or (is_full and stands_alone):
            slides.append("")
        slides[-1] += f"{paragraph}\n\n"
    return [slide.strip() for slide in slides if slide]


def as_slides(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Code is shown where it is the lesson, and hidden where it only imports or draws."""
    cells = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cells += [nbformat.v4.new_markdown_cell(text) for text in pieces(cell.source)]
            continue
        cell = copy.deepcopy(cell)
        draws = any("image/png" in output.get("data", {}) for output in cell.outputs)
        if "raise NotImplementedError" in cell.source:
            cell.outputs = []
        teaches = re.search(r"^(def|class) |# Eq\.", cell.source, re.M)
        sets_up = re.search(r"^(import|from) |lesson\.(trained|waiting)", cell.source, re.M)
        if draws and teaches and not sets_up:  # the code gets one slide, and its figure the next
            cells.append(nbformat.v4.new_code_cell(cell.source))
        if sets_up or draws:
            cell.metadata["transient"] = {"remove_source": True}
            if not cell.outputs:
                continue
        cells.append(cell)
    for cell in cells:
        cell.metadata["slideshow"] = {"slide_type": "slide"}
    return nbformat.v4.new_notebook(cells=cells, metadata=notebook.metadata)


def write(folder: Path) -> None:
    exporter = SlidesExporter(
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        mathjax_url=MATHJAX,
        reveal_width="1280",
        reveal_height="720",
    )
    paths = {x: folder / f"{x.stem}.slides.html" for x in sorted(COURSE.glob("*.ipynb"))}
    for path in paths.values():
        if path.exists() and not path.read_bytes().endswith(MARK.encode()):
            raise UserError(
                f"{path} exists, and this command did not write it. Name another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for source, path in paths.items():
        notebook = as_slides(nbformat.read(source, 4))
        page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": source.stem}})
        path.write_bytes((page.replace("</head>", f"{STYLE}</head>", 1) + MARK).encode())
        print(path)
