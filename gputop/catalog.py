"""GPU specifications and prices: the bundled ones, with the user's on top."""

import datetime
import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from gputop.bundled import bundled
from gputop.errors import GputopError
from gputop.median import median
from gputop.samples import Device
from gputop.units import GIB, count, dollars
from gputop.yamlfile import POSITIVE, SWITCH, TEXT, Kind, YamlFile, list_of, one_of, suggestion

USABLE_MEMORY_SHARE = 0.91  # ECC and the driver's reserve: a 16 GB T4 offers 14.6 GiB, a 48 GB L40S 44.4
_VARIANTS = {"ti", "super", "d", "max", "server"}  # each makes another product of a model: "max" is of Max-Q
_BRANDS = {"geforce", "tesla"}
PARSED = "parsed.json"  # the bundled files once they are read and checked, which takes longer than a whole `--json`


class Card(NamedTuple):
    id: str
    label: str
    names: tuple[str, ...]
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
    basis: str | None = None
    sources: tuple[str, ...] = ()

    @property
    def usable_bytes(self) -> float:
        """At the least, whatever kind of card it is: unasked advice to move a job must not run it out of memory."""
        return self.memory_gb * GIB * USABLE_MEMORY_SHARE

    @property
    def data_centre(self) -> bool:
        """Neither a GeForce nor a workstation card."""
        return not self.desktop and ("RTX" not in self.label or self.label.endswith("Server"))

    @property
    def has_tensor_cores(self) -> bool:
        return bool(self.fp16_tflops) and (self.compute_capability or 7) >= 7

    @property
    def has_seven_slices(self) -> bool:
        """The A30 and the RTX PRO cards have MIG too, but divide in two or four."""
        return bool(self.mig) and self.memory_gb >= 40 and "RTX" not in self.label

    @property
    def needs_nvlink_bridge(self) -> bool:
        """A card in a slot, as against a module on a board that links them all."""
        in_a_slot = "PCIe" in self.label or "NVL" in self.label
        return bool(self.nvlink_gbs) and "SXM" not in self.label and (in_a_slot or (self.nvlink_gbs or 0) < 300)


class Offer(NamedTuple):
    provider: str
    tier: str
    usd_per_hour: float
    date: datetime.date
    source: str | None = None


class Price(NamedTuple):
    """The user's own, or the median on-demand list price with the date of its oldest offer."""

    usd_per_hour: float
    is_list_price: bool = False
    date: datetime.date | None = None
    offers: int | None = None  # how many the list price rests on

    @property
    def source(self) -> str:
        return "list" if self.is_list_price else "user"

    @property
    def in_a_column(self) -> str:
        return f"{'~' * self.is_list_price}{self.usd_per_hour:.2f}"

    @property
    def basis(self) -> str:
        return f"{count(self.offers, 'offer')}, {self.date}" if self.offers else "your price"

    def __str__(self) -> str:
        return f"{dollars(self.usd_per_hour)}/h" + (" ~list" if self.is_list_price else "")


_PCI_ID = Kind(
    'four hex digits in quotes, as "2330"', lambda v: type(v) is str and bool(re.fullmatch("[0-9a-f]{4}", v))
)
_CARD_KEYS = dict.fromkeys(Card._fields[1:], POSITIVE) | {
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
    "date": Kind("a date, as 2026-11-28", lambda v: type(v) is datetime.date),
    "source": TEXT,
}


def _plain(name: str) -> str:
    """Older drivers leave the maker out of the name, and newer ones put it before Tesla."""
    return " ".join(name.casefold().split()).removeprefix("nvidia ")


def _words(name: str) -> set[str]:
    """Split a name into its words, also where people run them together, as in rtx4070ti."""
    spaced = re.sub(r"(?<=\b[rg]tx)(?=a?\d)|(?<=\d)(?=(ti|super|d)\b|tisuper\b)|(?<=ti)(?=super\b)", " ", _plain(name))
    return set(re.findall(r"[^ _-]+", spaced)) - _BRANDS


def _checksum(folder: Path) -> int:
    return zlib.crc32((folder / "gpus.yaml").read_bytes() + (folder / "prices.yaml").read_bytes())


class Catalog:
    def __init__(self, user_folder: Path | None = None) -> None:
        self.cards: dict[str, Card] = {}
        self.offers: dict[str, list[Offer]] = {}
        self._own_prices: dict[str, float] = {}
        self._by_name: dict[str, str] = {}
        own = bundled("catalog")
        parsed = json.loads((own / PARSED).read_bytes())
        if parsed["checksum"] == _checksum(own):
            self._add_parsed(parsed)
        else:  # they have been edited since `make catalog`
            self._add_folder(own)
        if user_folder:
            self._add_folder(user_folder)

    def as_parsed(self) -> dict[str, Any]:
        cards = [{k: v for k, v in card._asdict().items() if v not in (None, ())} for card in self.cards.values()]
        offers = [[card_id, *offer] for card_id, offers in self.offers.items() for offer in offers]
        return {"checksum": _checksum(bundled("catalog")), "cards": cards, "offers": offers}

    def _add_parsed(self, parsed: dict[str, Any]) -> None:
        for keys in parsed["cards"]:
            card = Card(**keys | {key: tuple(value) for key, value in keys.items() if type(value) is list})
            self.cards[card.id] = card
            self._by_name |= dict.fromkeys(map(_plain, card.names), card.id)
        for card_id, provider, tier, usd_per_hour, date, source in parsed["offers"]:
            offer = Offer(provider, tier, usd_per_hour, datetime.date.fromisoformat(date), source)
            self.offers.setdefault(card_id, []).append(offer)

    def _add_folder(self, folder: Path) -> None:
        self._add_cards(YamlFile(folder / "gpus.yaml", "bad-catalog"))
        self._add_prices(YamlFile(folder / "prices.yaml", "bad-catalog"))

    def _add_cards(self, file: YamlFile) -> None:
        named_here: dict[str, str] = {}
        for card_id, entry in file.entries.items():
            if not TEXT.accepts(card_id):
                raise file.error(f"{card_id!r} cannot be an id.")
            earlier = self.cards.get(card_id)
            keys = file.checked(entry, _CARD_KEYS, card_id, required=() if earlier else ("names", "memory_gb"))
            card = (earlier or Card(card_id, card_id, (), 0))._replace(**keys)
            self.cards[card_id] = card
            for name in card.names:
                if named_here.setdefault(_plain(name), card_id) != card_id:
                    raise file.error(f"{card_id}: the name {name!r} is also {named_here[_plain(name)]}'s.")
        self._by_name |= named_here

    def _add_prices(self, file: YamlFile) -> None:
        for card_id, entry in file.entries.items():
            if card_id not in self.cards:
                raise file.error(f"no GPU has the id {card_id!r}.{suggestion(card_id, self.cards)}")
            if type(entry) is list:
                offers = (file.checked(offer, _OFFER_KEYS, card_id, Offer._fields[:4]) for offer in entry)
                self.offers.setdefault(card_id, []).extend(Offer(**offer) for offer in offers)
            else:
                self._own_prices |= file.checked({card_id: entry}, {card_id: POSITIVE})

    def match(self, device: Device) -> Card | None:
        """By the whole name, never by a part of it. The PCI id must agree where both sides have one."""
        if device.virtual:  # a vGPU has the whole card's PCI id and a slice of its speed
            return None
        by_name = self.cards.get(self._by_name.get(_plain(device.name or ""), ""))
        if by_name:
            agrees = not by_name.pci_ids or device.pci_device_id in (None, *by_name.pci_ids)
            return by_name if agrees else None
        if device.name is not None and _plain(device.name) != "graphics device":  # what a driver calls a newer card
            return None
        by_id = [card for card in self.cards.values() if device.pci_device_id in card.pci_ids]
        fits = len(by_id) == 1 and (device.memory_total_bytes or 0) >= by_id[0].usable_bytes
        return by_id[0] if fits else None

    def search(self, text: str) -> list[Card]:
        """What a person means by `text`: one id, label or name, or else every card that has all its words.

        A model's number stands for no variant that it does not name: 4090 is not the 4090 D, nor 2080 the 2080 Ti.
        """
        wanted = _plain(text)
        for card in self.cards.values():
            if wanted in (card.id.casefold(), _plain(card.label), *map(_plain, card.names)):
                return [card]
        words = _words(wanted)
        having = [card for card in self.cards.values() if words and words <= _words(f"{card.label} {card.id}")]
        names_a_model = any(word[-1].isdigit() for word in words)
        found = [card for card in having if not (names_a_model and _words(card.label) & (_VARIANTS - words))]
        if not found:
            hint = suggestion(wanted, self.cards) or " `gputop catalog` lists them."
            hint = f" Did you mean {' or '.join(card.id for card in having)}?" if having else hint
            raise GputopError("unknown-gpu", f"No GPU in the catalog is called {text!r}.{hint}")
        return found

    def one(self, text: str) -> Card:
        found = self.search(text)
        if len(found) > 1:
            raise GputopError("unknown-gpu", f"{text!r} could be {', '.join(c.id for c in found)}. Give one id.")
        return found[0]

    def price(self, card: Card) -> Price | None:
        if card.id in self._own_prices:
            return Price(self._own_prices[card.id])
        offers = [offer for offer in self.offers.get(card.id, ()) if offer.tier == "on-demand"]
        if not offers:
            return None
        typical = median(offer.usd_per_hour for offer in offers)
        return Price(
            round(typical, 4), is_list_price=True, date=min(offer.date for offer in offers), offers=len(offers)
        )
