from collections import Counter
from pathlib import Path

import shapewise


def test_no_folder_holds_more_than_30_modules():
    folders = Counter(path.parent for path in Path(shapewise.__file__).parent.rglob("*.py"))
    assert max(folders.values()) <= 30
