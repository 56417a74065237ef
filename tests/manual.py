"""The classes that the manual shows users how to write, as it prints them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(page):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join(blocks)


_page = ROOT / "docs" / "extending.md"
_tree = ast.parse(examples(_page))
_tree.body = [n for n in _tree.body if isinstance(n, ast.ClassDef | ast.Import | ast.ImportFrom)]
exec(compile(_tree, _page, "exec"))
