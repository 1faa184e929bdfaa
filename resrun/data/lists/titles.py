"""What a column's title says of it."""

import re

from resrun.data.lists.names import words_of

# These match a title's key.
PATH_TITLE = re.compile(r"(image|img|photo|picture|file|full|rel|relative)(file)?(name|path)?s?|paths?|fname")
ID_TITLE = re.compile(r"(image|img|photo|picture|file)?ids?|name")
ONE_FOR_EACH_TITLE = re.compile(
    rf"{PATH_TITLE.pattern}|{ID_TITLE.pattern}|index|idx|unnamed\d+|text|captions?|description|prompt|title"
    r"|(file)?size|bytes|md5|sha\d*|hash|checksum"
)
FOLD_TITLE = re.compile(r"k?fold")
NOTES_TITLE = re.compile(r"index|idx|no|nr|row|unnamed\d+|k?fold|width|height|date|notes?|comments?|remarks?|url")
BOX_TITLE = re.compile(r"b?(box)?([xy](min|max|center|centre|[012])?|[wh]|left|top|right|bottom)|b?box")
SPLIT_TITLE = re.compile(r"(data|dataset|image|train|val|test)*(split|subset|partition)")
MAY_BE_SPLIT_TITLE = re.compile(r"(data|image)?set|usage|phase|stage|group")
IN_SPLIT_TITLE = re.compile(r"(?P<is>is)?(?P<split>train|training|val|valid|validation|test)(set|img|image)?")
HOLDS_TITLE = re.compile(r"(label)?(confidence|(is)?present)")
# Whether 1 keeps the row or drops it, and what 0 then means, differs from list to list.
DOUBT_TITLE = re.compile(
    r"(label)?(is)?(verified|confirmed|approved|accepted|rejected|absent|negative|excluded?|ignored?|wrong|keep|valid"
    r"|correct|positive|presence|exists)"
)
# These do not settle which column has the labels, but no other is taken over them.
LIKELY_LABEL_TITLE = re.compile(r"species|breed|diagnosis|dx|disease")

_LABEL_WORD = re.compile(r"(sub|super)?(labels?|class(es)?|targets?|categor(y|ies))(ids?|idx|index|names?)?")
# With one of these, as in `label_source`, a column is about the label.
_ABOUT_WORD = re.compile(
    r"source|by|author|annotator|date|time|confidence|score|prob|probability|weight|quality|version|status|count|num"
    r"|n|width|height|size|path|file|url|notes?|comments?|pred|predicted|has|is|verified|present|correct"
)


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def says_label(title: str) -> bool:
    words = words_of(title)
    return any(map(_LABEL_WORD.fullmatch, words)) and not any(map(_ABOUT_WORD.fullmatch, words))


def is_known_title(title: str) -> bool:
    patterns = PATH_TITLE, ID_TITLE, NOTES_TITLE, BOX_TITLE, SPLIT_TITLE
    return says_label(title) or any(pattern.fullmatch(title_key(title)) for pattern in patterns)
