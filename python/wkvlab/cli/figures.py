"""The commands' figures, as bytes."""

import io
from typing import Any


def rendered(figure: Any, suffix: str) -> bytes:
    """Drawing is slow and imports modules, so it is done before the file is opened."""
    image = io.BytesIO()
    figure.savefig(image, format=suffix[1:].lower(), dpi=110)
    return image.getvalue()
