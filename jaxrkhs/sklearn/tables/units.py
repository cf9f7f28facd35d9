"""Units and currencies: one name for each, and the factors between them."""

import re
import unicodedata
from functools import lru_cache

from price_parser import Price
from scipy import constants as si

# Each unit's spellings, the first of which is its name, and its size.
_SIZES = {
    "time": {
        "ms msec millisecond": 1e-3, "s sec second": 1, "min minute": 60, "h hr hour": si.hour,
        "d day": si.day, "wk week": si.week, "mo mth month": si.Julian_year / 12, "y yr year": si.Julian_year,
    },
    "mass": {
        "mcg μg ug": 1e-9, "mg": 1e-6, "g gm gram": 1e-3, "kg kilo kilogram": 1, "t tonne": 1e3,
        "oz ounce": si.ounce, "lb pound": si.pound, "stone": si.stone,
    },
    "length": {
        "mm millimetre millimeter": 1e-3, "cm centimetre centimeter": 1e-2, "m metre meter": 1,
        "km kilometre kilometer": 1e3, "in inch inches \" '' ′′ ”": si.inch, "ft foot feet ' ′ ’": si.foot,
        "yd yard": si.yard, "mi mile": si.mile,
    },
    "area": {
        "m2 sqm": 1, "ha hectare": 1e4, "km2 sqkm": 1e6, "sqft ft2": si.foot**2, "sqyd": si.yard**2,
        "acre": si.acre,
    },
    "volume": {"ml cc cm3": 1e-3, "cl": 1e-2, "dl": 0.1, "l ltr litre liter": 1, "m3": 1e3},
    "speed": {"m/s": 1, "km/h kmh kph kmph": si.kmh, "mph": si.mph},
    "power": {"w watt": 1, "kw": 1e3, "megaw": 1e6},
    "energy": {"wh": 1, "kwh": 1e3, "megawh": 1e6, "gwh": 1e9},
    "memory": {"b byte": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12},
    "share": {"% percent pct": 1e-2, "‰": 1e-3},
}  # fmt: skip
_MONEY = [
    "$ usd us$ dollar",
    "€ eur euro",
    "£ gbp",
    "¥ jpy yen 円",
    "₹ inr rs rupee",
    "元 cny rmb yuan",
    "kr",
]
_OTHERS = ["°c degc celsius", "°f degf fahrenheit", "° deg degree", "hp bhp", "v volt", "x ×", "rpm", "mpg"]
_SPELLINGS = [words.split() for group in (*_SIZES.values(), _MONEY, _OTHERS) for words in group]
_NAMES = {word: words[0] for words in _SPELLINGS for word in words}
_MEASURES = {words.split()[0]: (kind, size) for kind, own in _SIZES.items() for words, size in own.items()}


@lru_cache(1024)
def named(text: str) -> str:
    """The same for "Kgs" and "kilo", and for "visit" and "visits"; but not for "mW" and "MW"."""
    key = re.sub(r"[ .^]", "", re.sub(r"^M(?=(W|Wh|V|J|Hz|Pa)$)", "mega", text)).casefold()
    key = f"/{key[3:]}" if text.casefold().startswith("per ") else key
    single = key.removesuffix("s") if len(key) > 2 else key
    return _NAMES.get(key) or _NAMES.get(single) or (key if is_money(text) else single)


@lru_cache(1024)
def is_money(text: str) -> bool:
    """A single letter is not, though some currencies have one: it is more often part of a code."""
    if len(text) < 6 and any(unicodedata.category(letter) == "Sc" for letter in text):
        return True
    listed = Price.fromstring(text).currency == text
    return listed or any(text.casefold().rstrip(".") in words.split() for words in _MONEY)


def is_known(name: str) -> bool:
    return name in _NAMES


def measure(name: str) -> str:
    """Such as "mass". A unit with no factor to any other is a measure of its own."""
    return _MEASURES.get(name, (name, 1))[0]


def size(name: str) -> float:
    return _MEASURES.get(name, (name, 1))[1]
