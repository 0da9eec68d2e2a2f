"""Writing a file so that a reader sees the old content or the new, never a part."""

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replace the file at `path`, and keep its permissions."""
    target = path.resolve()  # Writing through a link must not replace the link.
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot save {path}: it exists and is not a regular file.")
    # Unlike tempfile, open() gives the permissions that the umask asks for.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8", newline="\n") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
