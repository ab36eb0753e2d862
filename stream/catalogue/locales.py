"""The language of a published model, which only its name and its README tell."""

import re
from collections.abc import Iterable
from pathlib import Path

from voxloom.stream.languages import NAMES

# Vosk's models are published in these.
_CODES = "ar bn br ca cs de el en eo es fr gu hi it ja ka kk ko ky nl pl pt ru sv te tg tr uk uz vi"
_LANGUAGES = {code: NAMES[code] for code in _CODES.split()}
_LANGUAGES |= {"fa": "persian|farsi", "tl": "filipino|tagalog", "zh": "chinese|mandarin"}
_COUNTRY_CODES = {"cn": "zh", "kz": "kk", "ua": "uk", "vn": "vi"}  # where Vosk names the country
_REGIONS = {"US": "US|American", "GB": "UK|British", "IN": "Indian"}  # of English

# Not every pair of letters after a language is a region: in "pt-fb" it is the maker.
_NAME = re.compile(
    r"vosk-model-(?:[a-z]{3,}-)*(?P<language>[a-z]{2})(?:-(?P<region>br|gb|gr|in|ph|tn|us))?\b"
)


def language_of(names: Iterable[str], readme: Path) -> str | None:
    """Give a BCP 47 tag, from the first name that is a published one, or from the README."""
    for name in names:
        if match := _NAME.match(name.lower().replace("_", "-")):
            language = _COUNTRY_CODES.get(match["language"], match["language"])
            if language in _LANGUAGES:
                return f"{language}-{match['region'].upper()}" if match["region"] else language
    return _in_title(readme) if readme.is_file() else None


def named_language(names: Iterable[str]) -> str | None:
    """Give the language in a name like "sherpa-onnx-lstm-en-2023-02-17", unless it has several."""
    for name in filter(re.compile("sherpa-onnx-|icefall-").match, names):
        words = re.split("[-_]", name.lower())
        found = [tag for tag, own in _LANGUAGES.items() if {tag, own} & {*words}]
        if len(found) == 1 and not {"bilingual", "trilingual", "multilingual"} & {*words}:
            return found[0]
    return None


def _in_title(readme: Path) -> str | None:
    """Only a first line that names one language counts, such as "US English model for Vosk"."""
    with readme.open(encoding="utf-8-sig", errors="replace") as file:
        title = file.read(1000).strip().partition("\n")[0]
    found = [tag for tag, name in _LANGUAGES.items() if re.search(rf"\b({name})\b", title, re.I)]
    if len(found) != 1:
        return None
    for region, adjective in _REGIONS.items():
        if re.search(rf"\b({adjective}) English\b", title, re.I):
            return f"en-{region}"
    return found[0]
