"""One cell as people show a number: its sign, digits, multiple and unit."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from price_parser.parser import parse_number

from . import durations, units

# price-parser reads the digits. It finds a number in any text, and drops its sign, so the cell is cut first.
_PARTS = re.compile(
    r"(\D*?)((?:(?<![^\W\d])[.,])?\d(?:[\d.,'’ ]*\d)?)([eE][-+]?\d{1,3})?((?:\D*[a-z^][23])?\D*)"
)
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other} '’])(\d\d\2)*\d{{3}}(\2\d{{3}})*)([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}
_PIECE = re.compile(r"(\d+(?:\.\d+)?) ?([^\d\s,.]+)\.?,? ?(?:and )?")
_UNIT = re.compile(r"([^\W\d_]|[%‰°×/'\"′’”])([^\W_]|[%°/'′^. ]){0,15}")
_MULTIPLES = {
    "thousand": 1e3, "lakh": 1e5, "lac": 1e5, "万": 1e4, "million": 1e6, "mn": 1e6, "mln": 1e6, "mio": 1e6,
    "crore": 1e7, "billion": 1e9, "bn": 1e9, "mrd": 1e9, "trillion": 1e12, "tn": 1e12,
}  # fmt: skip
_LETTERS = {"k": 1e3, "l": 1e5, "m": 1e6, "mm": 1e6, "mil": 1e6, "cr": 1e7, "b": 1e9, "t": 1e12}  # Or units.


class Amount(NamedTuple):
    point: float = np.nan  # Its value if the decimal mark is a point, or NaN if it cannot be.
    comma: float = np.nan
    digits: str = ""
    unit: str = ""
    multiple: float = 1.0  # What the values have been multiplied by.
    perhaps: float = 1.0  # What they are to be multiplied by, if `unit` is a multiple and no unit.
    # If it could be a label: what follows the digits, from "word" by "letter" to "code"; or "prefix".
    doubt: str = ""
    form: str = ""  # Of a duration.


def amount(text: str) -> Amount:
    if timed := durations.seconds(text):
        unit = "s in UTC" if timed[1] == "zoned" else "s"
        return Amount(timed[0], timed[0], unit=unit, form=timed[1])
    if compound := _compound(text):
        return compound
    if not (parts := _PARTS.fullmatch(text)):
        nothing = "-" in text and units.is_money(unit := text.replace("-", "").strip())  # As accounts show 0.
        return Amount(0.0, 0.0, unit=units.named(unit)) if nothing else Amount()
    before, digits, power, after = parts.groups("")
    around = _around(before, after, bool(re.search("[.,]", digits)), bool(re.search(r"[.,]\d\d$", digits)))
    if not around or (re.match(r"0\d", digits) and (around.doubt or before[-1:].isalpha())):
        return Amount()
    factor, bare = around.point * float(f"1{power}"), re.sub("['’]", "", digits)
    point, comma = (
        factor * float(parse_number(bare, mark) or 0) if pattern.fullmatch(digits) else np.nan
        for mark, pattern in _DIGITS.items()
    )
    return Amount(point, comma, digits, *around[3:])


@lru_cache(1024)
def _around(before: str, after: str, fraction: bool, cents: bool) -> Amount | None:
    """What this text makes of the number 1."""
    after = re.sub(r"[.,/]-(?!\w)|\.$", "", after)  # 12,- and 500/- are whole prices.
    after = re.sub(r"[(\[]([^()]+)[)\]]", r"\1", after)
    signs = re.sub(r"[^-+()]", "", f"{before}|{after}".replace("+", "", "+" in before))
    if signs not in ("", "-", "()") or (signs == "()" and "(" not in before) or re.search(r"-\w", after):
        return None
    prefix, suffix = (re.sub(r"[-+()]", "", own).strip() for own in (before.removeprefix("'"), after))
    money, doubt, multiple, perhaps = units.is_money(prefix), "", 1.0, 1.0
    joined = bool(re.search(r"[^\W\d]-?$", before))
    coded = prefix.isalpha() and (len(prefix) == 1 or (joined and not prefix.islower()))
    if prefix and not money and (coded or not units.is_known(units.named(prefix))):
        if not prefix.rstrip(".").isalpha() or (joined and not cents):
            return None
        doubt = "prefix"
    elif joined and not fraction and (before.endswith("-") or (prefix.isupper() and len(prefix) < 3)):
        return None  # Such as the room RM101, or the ticket PHP-12.
    word, rest = re.findall(r"^([^\W\d]*)\.? ?(.*)", suffix)[0]
    key = word.casefold()
    if key.removesuffix("s") in _MULTIPLES:
        multiple, suffix = _MULTIPLES[key.removesuffix("s")], rest
    elif key in _LETTERS:
        attached = after.startswith(word) and (word in "KM" or (word == "B" and fraction))
        if money or units.is_money(rest) or ((word == "k" or attached) and rest[:1] not in list("/23^")):
            multiple, suffix = _LETTERS[key], rest
        elif not rest:
            perhaps = _LETTERS[key]
    unit = units.named(suffix)
    if units.is_money(suffix) and (money or not prefix):
        prefix = ""
    elif suffix and not _UNIT.fullmatch(suffix):
        return None
    elif suffix and not money:
        spaced = after.startswith(" ")
        if unit in ("st", "nd", "rd", "th") and not spaced:
            return None
        if len(suffix) == 1 and suffix.isalpha() and not (suffix.islower() and suffix in "dghlmstxy"):
            doubt = "letter" if spaced or suffix in "CFLVWkp" else "code"
        elif not units.is_known(unit):
            if " " in suffix and not suffix.islower():
                return None  # Such as an address.
            doubt = "word" if spaced or not suffix.isupper() else "letter" if len(suffix) > 2 else "code"
    unit = f"{units.named(prefix)} {unit}".strip()
    return Amount(-multiple if signs else multiple, np.nan, "", unit, multiple, perhaps, doubt)


def _compound(text: str) -> Amount | None:
    """Such as 1h 30m, or 5'11"."""
    text = re.sub(r"^(\d['′’] ?\d\d?)$", r"\1in", text)
    if len(pieces := _PIECE.findall(text)) < 2 or _PIECE.sub("", text):
        return None
    names = [{"st": "stone"}.get(name, name) for name in (units.named(unit) for _, unit in pieces)]
    timed = "time" in map(units.measure, names)
    names = ["min" if timed and name == "m" else name for name in names]
    sizes = np.array(list(map(units.size, names)))
    if len(set(map(units.measure, names))) > 1 or (np.diff(sizes) >= 0).any():
        return None
    unit = "s" if timed else names[-1]
    value = sizes @ [float(number) for number, _ in pieces] / units.size(unit)
    return Amount(value, value, unit=unit, form="full" if timed else "")
