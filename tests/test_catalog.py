import json
import shutil

import pytest

from gputop.bundled import bundled
from gputop.catalog import Catalog
from gputop.config import load_config
from gputop.errors import GputopError
from gputop.samples import Device
from tests.support import GIB, catalog, report, run


def matched(name, pci=None, **more):
    card = catalog().match(Device(0, name=name, pci_device_id=pci, **more))
    return card and card.id


def test_each_of_the_84_cards_is_matched_by_its_own_names_and_ids():
    assert len(catalog().cards) == 84
    for card in catalog().cards.values():
        assert {matched(name, pci) for name in card.names for pci in (None, *card.pci_ids)} == {card.id}


@pytest.mark.parametrize(
    ("name", "pci", "expected"),
    [
        ("NVIDIA A10G", "2237", "a10g"),
        ("A100-SXM4-40GB", None, "a100-sxm4-40gb"),
        ("NVIDIA Tesla T4", None, "t4"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "2717", None),
        ("Quadro RTX 5000", "1eb5", None),
        ("NVIDIA A16", "25b6", None),
        ("NVIDIA L4-3Q", "27b8", None),
        ("NVIDIA A100", None, None),
        ("Graphics Device", "2330", "h100-sxm5-80gb"),
        (None, "1e30", None),
    ],
)
def test_look_alikes_are_not_confused(name, pci, expected):
    assert matched(name, pci, memory_total_bytes=80 * GIB) == expected


def test_a_vgpu_never_gets_the_whole_cards_peaks():
    assert matched("NVIDIA L4", "27b8", virtual=True) is None


def test_peaks_are_dense_and_the_price_is_the_on_demand_median():
    h100, rtx = report("catalog", "h100-sxm5-80gb", "RTX 4090")["gpus"]
    assert (h100["bf16_tflops"], h100["usd_per_hour"], h100["price_source"]) == (989, 4.89, "list")
    assert rtx["bf16_tflops"] == 165.2


def test_a_word_compares_the_cards_that_have_it_whole():
    heading = run("catalog", "h100").stdout.splitlines()[0]
    assert heading.split() == ["H100", "SXM", "H100", "NVL", "H100", "PCIe"]
    assert [card.id for card in catalog().search("a10")] == ["a10"]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("4090", ["rtx-4090"]),
        ("RTX4090", ["rtx-4090"]),
        ("4090d", ["rtx-4090-d"]),
        ("4070", ["rtx-4070"]),
        ("4070ti", ["rtx-4070-ti"]),
        ("geforce 4070 ti super", ["rtx-4070-ti-super"]),
        ("pro 6000", ["rtx-pro-6000"]),
        ("a100 80gb", ["a100-sxm4-80gb", "a100-pcie-80gb"]),
    ],
)
def test_a_number_stands_for_no_variant_that_it_does_not_name(text, ids):
    assert [card.id for card in catalog().search(text)] == ids


def test_a_model_of_which_the_catalog_has_only_a_variant_is_not_taken_for_it():
    with pytest.raises(GputopError, match="Did you mean rtx-2080-ti"):
        catalog().search("2080")


def test_users_add_cards_and_prices_even_from_notepad(config_dir):
    (config_dir / "gpus.yaml").write_text("mine:\r\n  names: [My GPU]\r\n  memory_gb: 8\r\nt4: {tdp_w: 60}", "utf-16")
    (config_dir / "prices.yaml").write_text("mine: 0.1\nt4: 0.2", "utf-8-sig")
    own = Catalog(config_dir)
    assert str(own.price(own.match(Device(0, name="My GPU")))) == "$0.10/h"
    assert (own.cards["t4"].tdp_w, own.cards["t4"].memory_gb, own.price(own.cards["t4"]).is_list_price) == (
        60,
        16,
        False,
    )


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("gpus.yaml", "x: {names: [X]}", "x: memory_gb is missing"),
        ("gpus.yaml", "t4: {tdp: 3}", "Did you mean tdp_w"),
        ("gpus.yaml", "t4: {tdp_w: .nan}", "tdp_w must be a number above 0"),
        ("prices.yaml", "l40z: 1", "no GPU has the id 'l40z'"),
        ("prices.yaml", "t4: $1", "t4 must be a number above 0"),
        ("config.yaml", "interval: 1\nprice: [", "line 3: not valid YAML"),
        ("config.yaml", "- interval", "expected `key: value` lines"),
        ("config.yaml", "intervall: 2", "Did you mean interval"),
        ("config.yaml", "interval: 0", "from 0.1 to 3600"),
        ("config.yaml", "mute: [batch]", "batch-size"),
        ("config.yaml", "available_gpus: [h100]", "no GPU has the id 'h100'"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(config_dir, file, text, cause):
    (config_dir / file).write_text(text)
    with pytest.raises(GputopError) as error:
        load_config(Catalog(config_dir))
    assert file in str(error.value) and cause in str(error.value)


def test_the_parsed_catalog_is_the_yaml_files_and_gives_way_when_they_are_edited(tmp_path, monkeypatch):
    folder, quick = shutil.copytree(bundled("catalog"), tmp_path / "catalog"), Catalog()
    assert json.loads((folder / "parsed.json").read_text())["checksum"] == quick.as_cache()["checksum"], "make catalog"
    monkeypatch.setattr("gputop.catalog.bundled", lambda _: folder)
    with (folder / "gpus.yaml").open("a") as file:
        file.write("new: {names: [New], memory_gb: 1}\n")
    edited = Catalog()
    assert edited.one("new") == edited.cards.pop("new")
    assert (edited.cards, edited.offers) == (quick.cards, quick.offers)
