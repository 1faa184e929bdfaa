import random

import pytest

from resrun.data.lists.text import ListText

WESTERN = "abc019_-./ ,#$%&()éüßÀñ©°€—“”½"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_names_that_look_like_no_language_are_decoded_as_written(encoding, tmp_path):
    rng, letters = random.Random(0), WESTERN if encoding == "cp1252" else WESTERN + "Ãжω犬ｱ🌻\u0301\u200b"
    for length in [*range(40), 3000] * 5:
        text = "".join(rng.choices(letters, k=length)) + "é.jpg\n"
        (path := tmp_path / "list.txt").write_bytes(text.encode(encoding))
        assert "".join(ListText(str(path)).lines()) == text
