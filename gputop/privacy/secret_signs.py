"""How a secret is recognised: by the name that it is given, or by how it looks. In doubt, a value is a secret."""

import re
from functools import lru_cache

from gputop import commandline

_NAME = re.compile(r"[\w.+-]{1,100}")
_WORD_OF_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # hfToken and HF_TOKEN are both hf and token
_SECRET_WORD = re.compile(
    r".*(?:secret|passw|passphrase|passcode|credential|apikey).*"
    r"|.*(?:token|(?<!mon)key|(?<!by)pass|pwd|cred|auth)s?"
    r"|pw|pat|psk|otp|authorization|bearer|cookies?|sig|signature|dsn|jwt|sas|salt|webhook"
)
# These mean a secret only at the end of a name: --wandb-api takes one, and --api-base and --pin-memory do not.
_SECRET_ENDING = re.compile(r"(?:^| )(?:api|licen[cs]e|login|session|pin|hook|ngrok|conn(?:ection)? ?str(?:ing)?)$")
# A number under a name with one of these words is an amount or an index, as in --max-tokens 512 or --key-dim 64.
_AMOUNT_WORD = re.compile(r"max|min|num|per|total|tokens|len|length|size|dim|count|pad|padding|eos|bos|unk|ids?")
_PASSWORD = re.compile(r"secret|passw|pwd", re.IGNORECASE)
_PATH_WORD = re.compile(r"file|path|dir|sock")

_NUMBER = re.compile(r"-?\d[\d_]{0,14}(?:\.\d{1,9})?(?:e[-+]?\d{1,2})?[kmbgt]?", re.IGNORECASE)
_PLAIN_VALUE = re.compile(
    r"[01]?|true|false|yes|no|on|off|none|null|auto|(?:fp|bf|tf|int)\d\d?|</?\|?[a-z_]{1,20}\|?>|\[[A-Z]{3,4}\]",
    re.IGNORECASE,
)
_PATH = re.compile(r"[/~]|\.\.?/|[\w/-]{1,200}\.[a-z]{2,5}$")
_DIGITS = re.compile(r"\d+")
_LOWER_CASE_SYLLABLE = re.compile(r"[a-z]{3,}")


@lru_cache(maxsize=512)
def _words_of_name(name: str) -> tuple[str, ...]:
    """Split a name such as hfToken or HF_TOKEN into its lower-case words."""
    return tuple(word.lower() for word in _WORD_OF_NAME.findall(name))


def names_a_secret(name: str) -> bool:
    """Return whether any part of an option's or a variable's name says that it holds a secret."""
    if not _NAME.fullmatch(name) or name.endswith("Error"):  # KeyError
        return False
    words = _words_of_name(name)
    return any(map(_SECRET_WORD.fullmatch, (*words, "".join(words)))) or ends_like_a_secret(name)


def ends_like_a_secret(name: str) -> bool:
    """Return whether a name's last word says that it holds a secret, as in WANDB.API_KEY but not in keys.py."""
    words = _words_of_name(name) if _NAME.fullmatch(name) else ()
    return bool(words) and bool(_SECRET_WORD.fullmatch(words[-1]) or _SECRET_ENDING.search(" ".join(words)))


def is_harmless(name: str, value: str) -> bool:
    """Return whether a secret-sounding name's value is plainly no secret: a setting, a count or a file's path."""
    words = _words_of_name(name)
    if _PLAIN_VALUE.fullmatch(value) or ("=" in value and commandline.is_setting(value)):
        return True
    if _NUMBER.fullmatch(value):
        may_be_pin = _PASSWORD.search(name) or (ends_like_a_secret(name) and len(value) > 3)
        is_amount = any(map(_AMOUNT_WORD.fullmatch, words))  # as in --max-tokens 512
        return is_amount or not may_be_pin
    return bool(words and _PATH_WORD.fullmatch(words[-1]) and _PATH.match(value))


def looks_random(run: str) -> bool:
    """Return whether a run of letters and digits looks like a key or a password, and not like ResNet50 or a date."""
    has_both_cases = run != run.lower() and run != run.upper()
    has_scattered_digits = len(_DIGITS.findall(run)) >= 3
    if has_scattered_digits and len(run) >= (8 if has_both_cases else 16):
        return True
    readable_letters = sum(map(len, _LOWER_CASE_SYLLABLE.findall(run)))
    return has_both_cases and len(run) >= 20 and readable_letters < len(run) / 2
