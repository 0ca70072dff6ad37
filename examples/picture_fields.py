"""Extracts typed fields from each picture in a folder. Usage: picture_fields.py FOLDER [MODEL]"""

import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from headrace import Engine, Request

FOLDER = Path(sys.argv[1])
MODEL = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the picture as JSON: its main color, and any text that is written in it."


class Picture(BaseModel):
    main_color: Literal["red", "green", "blue", "yellow", "brown", "gray"]
    text: str = Field(max_length=40)


def request(path: Path) -> Request:
    content = [{"type": "image", "image": path}, {"type": "text", "text": QUESTION}]
    return Request([{"role": "user", "content": content}], id=path.name)


paths = (path for path in sorted(FOLDER.iterdir()) if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp"))
with Engine(MODEL) as engine:
    for result in engine.map(map(request, paths), schema=Picture, temperature=0):
        print(result.id, repr(result.error or result.parsed or result.parse_error))
