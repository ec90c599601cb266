"""What the server is started with. It travels over stdin, which keeps the key out of the process list."""

from pathlib import Path

from pydantic import BaseModel

from execubench.models.chat_template import ChatTemplate


class ServerSettings(BaseModel):
    model_id: str
    pte: Path
    tokenizer: Path
    chat_template: ChatTemplate | None
    threads: int
    key: str
    port: int = 0
