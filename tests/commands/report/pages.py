"""Recordings for the report's tests, and a reader for its pages."""

from html.parser import HTMLParser
from pathlib import Path

from gputop.cli.main import main
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin
from scripts.simulate import A100, Work, level, simulate

HOSTILE = (
    "<script>document.title='pwned'</script><img src=/leak onerror=\"document.title='pwned'\">",
    "\"'></title></svg></style><link rel=stylesheet href=/leak><!-- &lt; {{ 7*7 }}",
    "![a](/leak) [b](javascript:c) <http://localhost/> http://localhost/x www.example.com me@example.com",
    "a | b \\| `c` ``` **d** _e_ ~~f~~ $g$ [^h]: \\",
    "x\n\n# title\n- item\r\n\u202eevil\u2066\x1b[31m",
)


def snapshot(name, samples, origin=None):
    export = Export(Path(name), origin or Origin())
    for sample in samples:
        export.add(sample)
    export.close()
    return name


def hostile_snapshot(text, name="hostile.jsonl.gz"):
    """`text` is every name in it. The job holds memory idly, for which the advice quotes its user and its command."""
    work = Work(text, level(0), level(30000), user=text, main_cpu_pct=0, workers=0, start_s=10)
    samples = (
        sample._replace(host=sample.host._replace(name=text, driver=text, cuda=text, slurm_job=text))
        for sample in simulate(A100._replace(name=text), 1, [work], 320, 10)
    )
    return snapshot(name, samples, Origin(simulated=True, about=text))


def written(*arguments, output="page.html"):
    assert main(["report", *map(str, arguments), "--output", output, "--force"]) == 0
    return Path(output).read_text(encoding="utf-8")


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())

    def of_class(self, name):
        return [attributes for _, attributes in self.tags if attributes.get("class") == name]
