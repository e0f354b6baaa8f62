"""What people call their columns."""

import re
from collections.abc import Iterable
from functools import lru_cache

# Best first. A name of the first two ranks is believed; a later one must suit the column's cells.
_USUAL = {
    "text": (
        "text",
        "message sentence review content",
        "texts messages sentences reviews contents body comment comments tweet tweets utterance "
        "query question description document doc article post sms msg email feedback phrase "
        "input prompt title subject headline summary abstract answer response narrative "
        "transcript complaint texte texto testo tekst teks nachricht kommentar commentaire "
        "comentario mensaje mensagem beschreibung текст 文本",
    ),
    "label": (
        "label",
        "labels class category intent sentiment target cats",
        "classes categories intents sentiments targets topic topics tag tags polarity emotion "
        "emotions classification y gold kategorie klasse catégorie categorie categoria categoría "
        "classe clase etiqueta étiquette etichetta rótulo метка класс 标签",
    ),
}
_RANKS = {
    role: {name: at for at, names in enumerate(ranks) for name in names.split()}
    for role, ranks in _USUAL.items()
}
BELIEVED, AMONG_WORDS = 1, 3
SPLIT_NAMES = {"train", "training", "test", "dev", "val", "valid", "validation", "split", "fold"}
_BOOKKEEPING = re.compile(
    r"id|ids|idx|index|uuid|guid|nr|row|date|datetime|timestamp|time|created|updated|url|link|"
    r"file|filename|path|split|fold|train|training|confidence|probability|length|count|predicted|"
    r"annotator|novelty|agreement|hash"
)


@lru_cache(1024)
def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:200]).casefold())


def rank(name: str, role: str) -> int | None:
    """How usual a name is for the text or the label: from 0 to AMONG_WORDS, or None."""
    exact = _RANKS[role].get(name.strip().casefold())
    if exact is None and looks_like_name(name) and not _RANKS[role].keys().isdisjoint(words(name)):
        return AMONG_WORDS
    return exact


def is_usual(name: str, others: Iterable[str] = ()) -> bool:
    known = ["id"], *_RANKS.values(), [other.strip().casefold() for other in others]
    return any(name.strip().casefold() in names for names in known)


def is_bookkeeping(name: str) -> bool:
    """Such as `tweet_id`, but not `label_id`: never the text or the label, unless asked for."""
    found = words(name) if looks_like_name(name) else []
    if found[1:] == ["id"] and found[0] in _RANKS["label"]:
        return False
    return any(_BOOKKEEPING.fullmatch(word) for word in found[:1] + found[-1:])


def is_unnamed(name: str) -> bool:
    return not name or bool(re.fullmatch(r"Unnamed: \d+", name))  # as pandas saves it again


def looks_like_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and not re.search(r"[!,]|\w{4}\.$|\.\.", cell)
