"""Runs the solved lessons, and turns them into slides, so that there is no second copy of the
course, and its figures show the real photos."""

import copy
import re
from pathlib import Path

import nbformat
from lesson import cells
from nbclient import NotebookClient
from nbconvert import SlidesExporter
from tqdm import tqdm

from socrel_kit.util import files
from socrel_kit.util.errors import UserError, note

MARK = f"<!-- {files.CREATOR_TAG} -->\n"
STYLE = """<style>
.reveal .slides section { max-height: 720px; overflow-y: auto }
.reveal .highlight pre { font-size: 17px }
.reveal .jp-RenderedImage img { height: auto; max-height: 600px; width: 90%; object-fit: contain }
</style>"""
MATHJAX = "https://cdnjs.cloudflare.com/ajax/libs/mathjax/2.7.7/MathJax.js?config=TeX-AMS_CHTML"
FOR_THE_STUDENT = re.compile(r"^(Right\. Your|Yours:|Ours, since) .*\n", re.M)
SCAFFOLD = re.compile(r"^ *### \w+ SOLUTION\n|\n+\w+ = check\(\w+\)$", re.M)


def pieces(text: str) -> list[str]:
    """A cell's text in slides: a new one at each heading, or when the last is full."""
    slides = [""]
    for paragraph in text.split("\n\n"):
        if "[Contents](" in paragraph:
            continue
        is_full = len(slides[-1]) > 200 and len(slides[-1] + paragraph) > 900
        stands_alone = len(paragraph) > 150 and not paragraph.startswith(("$$", "*["))
        if paragraph.startswith("#") or (is_full and stands_alone):
            slides.append("")
        slides[-1] += f"{paragraph}\n\n"
    return [slide.strip() for slide in slides if slide]


def shown_outputs(cell: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    """Without the progress bars, the widgets, and the lines that say whose parts were used."""
    outputs = [x for x in cell.outputs if x.get("name") != "stderr"]
    for output in outputs:
        if "text" in output:
            output.text = FOR_THE_STUDENT.sub("", output.text)
    is_widget = re.compile("jupyter.widget").search
    return [
        x for x in outputs if x.get("text", True) and not any(map(is_widget, x.get("data", [])))
    ]


def as_slides(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Code is shown where it is the lesson, and hidden where it only imports or draws."""
    slides = []
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            slides += [nbformat.v4.new_markdown_cell(text) for text in pieces(cell.source)]
            continue
        cell = copy.deepcopy(cell)
        cell.source, cell.outputs = SCAFFOLD.sub("", cell.source), shown_outputs(cell)
        draws = any("image/png" in output.get("data", {}) for output in cell.outputs)
        teaches = re.search(r"^(def|class) |# Eq\.", cell.source, re.M)
        sets_up = re.search(r"^(import|from) |lesson\.(trained|waiting)", cell.source, re.M)
        if draws and teaches and not sets_up:  # the code gets one slide, and its figure the next
            slides.append(nbformat.v4.new_code_cell(cell.source))
        if sets_up or draws:
            cell.metadata["transient"] = {"remove_source": True}
            if not cell.outputs:
                continue
        slides.append(cell)
    for cell in slides:
        cell.metadata["slideshow"] = {"slide_type": "slide"}
    return nbformat.v4.new_notebook(cells=slides, metadata=notebook.metadata)


def write(folder: Path, lessons: list[str]) -> None:
    """lessons holds the beginnings of their names, such as 6 or lab_a. If it is empty: all."""
    starts = tuple(x.zfill(2) for x in lessons) or ("",)
    paths = {x: folder / f"{x.stem}.slides.html" for x in cells.SOLVED if x.stem.startswith(starts)}
    for start in starts:
        if not any(x.stem.startswith(start) for x in paths):
            raise UserError(f"no lesson's name begins with {start}. Try 6, or lab_a.")
    for path in paths.values():
        if path.exists() and not path.read_bytes().endswith(MARK.encode()):
            raise UserError(
                f"{path} exists, and this command did not write it. Name another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    exporter = SlidesExporter(
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        mathjax_url=MATHJAX,
        reveal_width="1280",
        reveal_height="720",
    )
    for source, path in tqdm(paths.items(), "running the lessons", leave=False):
        notebook, where = cells.read(source), {"metadata": {"path": source.parent}}
        NotebookClient(notebook, resources=where, coalesce_streams=True).execute()
        page, _ = exporter.from_notebook_node(
            as_slides(notebook), {"metadata": {"name": source.stem}}
        )
        path.write_bytes((page.replace("</head>", f"{STYLE}</head>", 1) + MARK).encode())
        tqdm.write(str(path))
        outputs = [x for cell in cells.code_cells(notebook) for x in cell.outputs]
        if any("could not be fetched" in x.get("text", "") for x in outputs):
            note(f"{path.name} has a stand-in for something that could not be fetched.")
