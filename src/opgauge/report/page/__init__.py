"""The report is one HTML file that needs nothing else. It holds its data packed, and only shows them as text."""

import base64
import gzip
import hashlib
from pathlib import Path
from string import Template

import msgspec

from opgauge.records.files import replacing
from opgauge.report.page.data import Changes, Contents, page_data

__all__ = ["Changes", "Contents", "write_page"]

_HERE = Path(__file__).parent
# They become one script, in this order, and the views follow.
_SCRIPTS = ("parts.js", "address.js", "table.js", "plot.js", "search.js", "rows.js", "page.js")


def write_page(path: Path, contents: Contents) -> None:
    data = msgspec.json.encode(page_data(contents))
    files = [*(_HERE / name for name in _SCRIPTS), *sorted(_HERE.glob("views/*.js"))]
    script = "".join(file.read_text(encoding="utf-8") for file in files)
    page = Template((_HERE / "page.html").read_text(encoding="utf-8")).substitute(
        data=base64.b64encode(gzip.compress(data, 6, mtime=0)).decode(),
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
