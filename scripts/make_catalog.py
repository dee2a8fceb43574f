"""Write catalog/parsed.json from the YAML files beside it: python -m scripts.make_catalog"""

import json

from gputop.bundled import bundled
from gputop.catalog import CACHE_NAME, Catalog


def main() -> None:
    path = bundled("catalog") / CACHE_NAME
    path.write_text('{"checksum": null}')  # so that the YAML is read
    text = json.dumps(Catalog().as_cache(), separators=(",", ":"), default=str)
    path.write_text(text.replace("},{", "},\n{").replace("],[", "],\n[") + "\n")  # a line each, for diffs


if __name__ == "__main__":
    main()
