"""Lays jobs' thumbnails out on one page, each with its prompt and the providers it went to."""

import io
from math import ceil

from PIL import Image, ImageDraw, ImageFont

from orchestrator.client.client import Client
from orchestrator.domain.generation import Generation

COLUMNS = 6
TILE, CAPTION, GAP = 200, 44, 14
PAPER, INK, FAINT, MOVED = "#15171c", "#eceff4", "#98a0ad", "#ffb454"


def contact_sheet(client: Client, jobs: list[Generation]) -> Image.Image:
    rows = ceil(len(jobs) / COLUMNS)
    size = (GAP + COLUMNS * (TILE + GAP), GAP + rows * (TILE + CAPTION + GAP))
    sheet = Image.new("RGB", size, PAPER)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, job in enumerate(jobs):
        row, column = divmod(index, COLUMNS)
        left, top = GAP + column * (TILE + GAP), GAP + row * (TILE + CAPTION + GAP)
        thumbnail = Image.open(io.BytesIO(client.read(job.outputs[0], thumbnail=True)))
        thumbnail.thumbnail((TILE, TILE))
        sheet.paste(thumbnail, (left, top))
        providers = " > ".join(attempt.provider for attempt in job.attempts)
        pen.text((left, top + TILE + 5), job.prompt, INK, font)
        pen.text(
            (left, top + TILE + 24), providers, MOVED if len(job.attempts) > 1 else FAINT, font
        )
    return sheet
