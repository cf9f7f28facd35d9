"""What a column's name says of its cells."""

import re
from collections.abc import Hashable

_PEOPLE = "subject|subj|patient|participant|respondent"
_OWNERS = (
    f"{_PEOPLE}|person|individual|customer|client|user|member|student|employee|player|animal|household|"
    "family|account|store|shop|site|school|hospital|clinic|firm|company|device|machine"
)
COUNTER = r"^(unnamed \d+|index|idx|row|rownames|)$"
CODE = rf"^id\b|\b(id|code|zip|zipcode|postcode)$|^({_PEOPLE})$|\b({_OWNERS}) ?(id|no|nr|num|number|code|#)$"
DATE = r"(?<!to )\b(date|datetime|timestamp|stamp|dob|birthdate)\b|ed (at|on)$"
BIRTH = r"birth|\b(born|dob)\b"


def says(name: Hashable, pattern: str) -> bool:
    """The patterns see "patientID" and "Patient_id" as the words "patient id"."""
    if not isinstance(name, str):
        return False
    words = re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return bool(re.search(pattern, " ".join(words) or name.strip()))
