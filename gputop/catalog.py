"""GPU specifications and prices: the bundled ones, with the user's on top."""

import datetime
import json
import re
import zlib
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from gputop.bundled import bundled
from gputop.errors import GputopError
from gputop.samples import Device
from gputop.units import GIB, count, dollars
from gputop.yamlfile import POSITIVE, SWITCH, TEXT, ValueKind, YamlFile, did_you_mean, list_of, lists_as_tuples, one_of

USABLE_MEMORY_SHARE = 0.91  # ECC and the driver's reserve: a 16 GB T4 offers 14.6 GiB, a 48 GB L40S 44.4
_VARIANTS = {"ti", "super", "d", "max", "server"}  # words that make a model a different product; "max" as in Max-Q
_BRANDS = {"geforce", "tesla"}
# The places where people leave out a space: after rtx or gtx, before ti, super or d, and between ti and super.
_RUN_TOGETHER = r"(?<=\b[rg]tx)(?=a?\d)|(?<=\d)(?=(ti|super|d)\b|tisuper\b)|(?<=ti)(?=super\b)"
_NAME_OF_UNKNOWN_CARD = "graphics device"  # what a driver calls a card that is newer than itself
CACHE_NAME = "parsed.json"  # the bundled YAML files as JSON: to parse them would take longer than a whole `--json`
VOLTA_CAPABILITY = 7  # the first with tensor cores
MIN_SEVEN_SLICE_GB = 40  # the smallest A100
MIN_BOARD_NVLINK_GBS = 300  # V100 SXM2; a slower NVLink is a bridge between two cards


class Card(NamedTuple):
    """The specifications of one GPU model. The field names, except `id`, are the keys of gpus.yaml."""

    id: str
    label: str  # the short name that gputop prints
    names: tuple[str, ...]  # the names that drivers report for it
    memory_gb: float
    pci_ids: tuple[str, ...] = ()
    architecture: str | None = None
    compute_capability: float | None = None
    sms: int | None = None
    boost_mhz: float | None = None
    bandwidth_gbs: float | None = None
    tdp_w: float | None = None
    fp32_tflops: float | None = None
    tf32_tflops: float | None = None
    fp16_tflops: float | None = None
    fp16_acc16_tflops: float | None = None
    bf16_tflops: float | None = None
    fp8_tflops: float | None = None
    int8_tops: float | None = None
    measured_matmul_tflops: float | None = None
    nvlink_gbs: float | None = None
    pcie_gen: int | None = None
    mig: bool | None = None
    desktop: bool = False
    basis: str | None = None  # whether the figures are "published" or "derived"
    sources: tuple[str, ...] = ()

    @property
    def usable_bytes(self) -> float:
        """The memory that a job can count on. It errs low, so that advice to move a job never runs it out of memory."""
        return self.memory_gb * GIB * USABLE_MEMORY_SHARE

    @property
    def is_data_centre(self) -> bool:
        """Whether it is a data centre card. "RTX" marks a GeForce or workstation card, except in a Server edition."""
        return not self.desktop and ("RTX" not in self.label or self.label.endswith("Server"))

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has tensor cores. If its compute capability is unknown, an fp16 peak is taken to mean so."""
        is_before_volta = self.compute_capability is not None and self.compute_capability < VOLTA_CAPABILITY
        return bool(self.fp16_tflops) and not is_before_volta

    @property
    def has_seven_slices(self) -> bool:
        """Whether MIG divides it into sevenths. The A30 and the RTX PRO cards divide into only two or four."""
        return bool(self.mig) and self.memory_gb >= MIN_SEVEN_SLICE_GB and "RTX" not in self.label

    @property
    def needs_nvlink_bridge(self) -> bool:
        """Whether its NVLink needs a bridge between PCIe cards. SXM modules are linked by their board instead."""
        if not self.nvlink_gbs or "SXM" in self.label:
            return False
        return "PCIe" in self.label or "NVL" in self.label or self.nvlink_gbs < MIN_BOARD_NVLINK_GBS


class Offer(NamedTuple):
    """One provider's price for renting one GPU, on the date when it was seen."""

    provider: str
    tier: str
    usd_per_hour: float
    date: datetime.date
    source: str | None = None


class Price(NamedTuple):
    """What one GPU costs an hour: the user's own price, or a list price, which is the median on-demand offer."""

    usd_per_hour: float
    is_list_price: bool = False
    date: datetime.date | None = None  # of the oldest offer behind a list price
    offers: int | None = None  # how many the list price rests on

    @property
    def source(self) -> str:
        """Where the price is from, as the JSON names it."""
        return "list" if self.is_list_price else "user"

    @property
    def table_text(self) -> str:
        """The price without its unit, for a table. A list price is marked with ~."""
        return f"~{self.usd_per_hour:.2f}" if self.is_list_price else f"{self.usd_per_hour:.2f}"

    @property
    def basis(self) -> str:
        """Where the price is from, in words: "3 offers, 2026-11-28" for a list price, or else "your price"."""
        return f"{count(self.offers, 'offer')}, {self.date}" if self.offers else "your price"

    def __str__(self) -> str:
        return f"{dollars(self.usd_per_hour)}/h" + (" ~list" if self.is_list_price else "")


_PCI_ID = ValueKind(
    'four hex digits in quotes, as "2330"',
    lambda value: type(value) is str and bool(re.fullmatch("[0-9a-f]{4}", value)),
)
# Each field of a card that is not listed here is a number.
_CARD_KEYS = {field: POSITIVE for field in Card._fields if field != "id"} | {
    "label": TEXT,
    "names": list_of(TEXT),
    "pci_ids": list_of(_PCI_ID),
    "architecture": TEXT,
    "mig": SWITCH,
    "desktop": SWITCH,
    "basis": one_of("published", "derived"),
    "sources": list_of(TEXT),
}
_OFFER_KEYS = {
    "provider": TEXT,
    "tier": one_of("on-demand", "community", "spot"),
    "usd_per_hour": POSITIVE,
    "date": ValueKind("a date, as 2026-11-28", lambda value: type(value) is datetime.date),
    "source": TEXT,
}
_REQUIRED_OFFER_KEYS = ("provider", "tier", "usd_per_hour", "date")


def _normalized(name: str) -> str:
    """Return a GPU's name in lower case and without "NVIDIA", which only some drivers put first."""
    return " ".join(name.casefold().split()).removeprefix("nvidia ")


def _words(name: str) -> set[str]:
    """Return the words of a GPU's name without its brand. Words that are run together, as in rtx4070ti, are split."""
    spaced = re.sub(_RUN_TOGETHER, " ", _normalized(name))
    return set(re.findall(r"[^ _-]+", spaced)) - _BRANDS


def _checksum(folder: Path) -> int:
    """Return a checksum of the catalog's two YAML files in this folder."""
    return zlib.crc32((folder / "gpus.yaml").read_bytes() + (folder / "prices.yaml").read_bytes())


class Catalog:
    """The known GPU models and their prices. The files in `user_folder` add to the bundled ones and override them."""

    def __init__(self, user_folder: Path | None = None) -> None:
        """Load the bundled catalog, from its cache if that is up to date, and then the user's files."""
        self.cards: dict[str, Card] = {}  # by id
        self.offers: dict[str, list[Offer]] = {}  # by card id
        self._user_prices: dict[str, float] = {}  # by card id
        self._id_by_name: dict[str, str] = {}
        bundled_folder = bundled("catalog")
        cache = json.loads((bundled_folder / CACHE_NAME).read_bytes())
        if cache["checksum"] == _checksum(bundled_folder):
            self._load_cache(cache)
        else:  # the YAML files have been edited since `make catalog`
            self._load_folder(bundled_folder)
        if user_folder:
            self._load_folder(user_folder)

    def as_cache(self) -> dict[str, Any]:
        """Return the cards and offers in the form of the cache, which `make catalog` writes."""
        cards = [
            {key: value for key, value in card._asdict().items() if value not in (None, ())}
            for card in self.cards.values()
        ]
        offers = [[card_id, *offer] for card_id, offers in self.offers.items() for offer in offers]
        return {"checksum": _checksum(bundled("catalog")), "cards": cards, "offers": offers}

    def _load_cache(self, cache: dict[str, Any]) -> None:
        """Add the cards and offers from the result of `as_cache`, which were checked when it was made."""
        for fields in cache["cards"]:
            card = Card(**lists_as_tuples(fields))
            self.cards[card.id] = card
            self._id_by_name |= {_normalized(name): card.id for name in card.names}
        for card_id, provider, tier, usd_per_hour, date, source in cache["offers"]:
            offer = Offer(provider, tier, usd_per_hour, datetime.date.fromisoformat(date), source)
            self.offers.setdefault(card_id, []).append(offer)

    def _load_folder(self, folder: Path) -> None:
        """Add the folder's gpus.yaml and prices.yaml, either of which may be absent."""
        self._load_cards(YamlFile(folder / "gpus.yaml", "bad-catalog"))
        self._load_prices(YamlFile(folder / "prices.yaml", "bad-catalog"))

    def _load_cards(self, file: YamlFile) -> None:
        """Check and add the cards of a gpus.yaml. An entry for a known id changes only the fields that it gives."""
        id_by_name: dict[str, str] = {}  # a name must be unique in this file, but may override an earlier file's
        for card_id, entry in file.entries.items():
            if not TEXT.accepts(card_id):
                raise file.error(f"{card_id!r} cannot be an id.")
            known_card = self.cards.get(card_id)
            fields = file.checked(entry, _CARD_KEYS, card_id, required=() if known_card else ("names", "memory_gb"))
            base = known_card or Card(id=card_id, label=card_id, names=(), memory_gb=0)
            card = self.cards[card_id] = base._replace(**fields)
            for name in card.names:
                owner_id = id_by_name.setdefault(_normalized(name), card_id)
                if owner_id != card_id:
                    raise file.error(f"{card_id}: the name {name!r} is also {owner_id}'s.")
        self._id_by_name |= id_by_name

    def _load_prices(self, file: YamlFile) -> None:
        """Check and add the entries of a prices.yaml. Each is a list of offers, or one number: the user's own price."""
        for card_id, entry in file.entries.items():
            if card_id not in self.cards:
                raise file.error(f"no GPU has the id {card_id!r}.{did_you_mean(card_id, self.cards)}")
            if type(entry) is list:
                offers = [Offer(**file.checked(item, _OFFER_KEYS, card_id, _REQUIRED_OFFER_KEYS)) for item in entry]
                self.offers.setdefault(card_id, []).extend(offers)
            else:
                self._user_prices |= file.checked({card_id: entry}, {card_id: POSITIVE})

    def match(self, device: Device) -> Card | None:
        """Return the catalog's card for this device, or None if it is unknown or a vGPU.

        The whole name must match, and so must the PCI id if both have one. A device that the driver cannot name is
        matched by its PCI id.
        """
        if device.virtual:  # a vGPU has the whole card's PCI id, but only a share of its speed
            return None
        name = _normalized(device.name or "")
        if name in self._id_by_name:
            card = self.cards[self._id_by_name[name]]
            pci_id_agrees = not card.pci_ids or device.pci_device_id is None or device.pci_device_id in card.pci_ids
            return card if pci_id_agrees else None
        if device.name is None or name == _NAME_OF_UNKNOWN_CARD:
            return self._match_by_pci_id(device)
        return None

    def _match_by_pci_id(self, device: Device) -> Card | None:
        """Return the only card with the device's PCI id, provided that the device has that card's memory."""
        cards = [card for card in self.cards.values() if device.pci_device_id in card.pci_ids]
        if len(cards) == 1 and (device.memory_total_bytes or 0) >= cards[0].usable_bytes:
            return cards[0]
        return None

    def search(self, text: str) -> list[Card]:
        """Return the card with this id, label or name, or else every card that has all the words of `text`.

        Raise an error if there is none.
        """
        query = _normalized(text)
        for card in self.cards.values():
            if query in (card.id.casefold(), _normalized(card.label), *map(_normalized, card.names)):
                return [card]
        words = _words(query)
        candidates = [card for card in self.cards.values() if words and words <= _words(f"{card.label} {card.id}")]
        if not candidates:
            hint = did_you_mean(query, self.cards) or " `gputop catalog` lists them."
        elif matches := _without_other_variants(candidates, words):  # "2080" does not mean the 2080 Ti
            return matches
        else:
            hint = f" Did you mean {' or '.join(card.id for card in candidates)}?"
        raise GputopError("unknown-gpu", f"No GPU in the catalog is called {text!r}.{hint}")

    def one(self, text: str) -> Card:
        """Return the one card that `text` means. Raise an error if it means none, or several."""
        cards = self.search(text)
        if len(cards) > 1:
            raise GputopError("unknown-gpu", f"{text!r} could be {', '.join(card.id for card in cards)}. Give one id.")
        return cards[0]

    def price(self, card: Card) -> Price | None:
        """Return the user's own price for the card, or else the median on-demand offer, or None if there is none."""
        if card.id in self._user_prices:
            return Price(self._user_prices[card.id])
        offers = [offer for offer in self.offers.get(card.id, ()) if offer.tier == "on-demand"]
        if not offers:
            return None
        usd_per_hour = round(median(offer.usd_per_hour for offer in offers), 4)
        return Price(usd_per_hour, is_list_price=True, date=min(offer.date for offer in offers), offers=len(offers))


def _without_other_variants(cards: list[Card], query_words: set[str]) -> list[Card]:
    """If the query has a model number, drop the variants that it does not name: "2080" does not mean the 2080 Ti."""
    has_model_number = any(word[-1].isdigit() for word in query_words)
    if not has_model_number:
        return cards
    unnamed_variants = _VARIANTS - query_words
    return [card for card in cards if _words(card.label).isdisjoint(unnamed_variants)]
