"""Recognize a training step, an epoch's heading or a loss in one line of a job's output."""

import math
import re
from typing import NamedTuple

from gputop.samples.progress import BATCHES, OPTIMIZER_STEPS, SAMPLES


class StepLine(NamedTuple):
    """What one line of output says of a training step."""

    form: str  # "bar" for tqdm, another program's name, or the line's word for a step, such as "iter"
    step: int
    total: int | None = None  # of the epoch or of the whole job, which `scope` may tell
    scope: str | None = None  # "epoch" or "job": what `step` counts within
    epoch: int | None = None
    last_epoch: int | None = None  # as in "Epoch 3/10"
    first_epoch: int | None = None  # 0 or 1, if the program is known
    step_s: float | None = None  # the time of a step, if the line states it
    clock_s: float | None = None  # the time of day, if the line begins with it
    counts: str | None = None
    says_training: bool = False  # it has a loss, an epoch or a word such as "train"


class Epoch(NamedTuple):
    """An epoch that is announced on a line of its own, or by a progress bar that counts epochs."""

    number: int
    last: int | None
    first: int | None = None


def _pattern(text: str) -> re.Pattern[str]:
    """Compile a pattern that ignores case, in which COUNT and TIME stand for a whole and a decimal number."""
    count, time = r"(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?!\d)", r"\d{1,9}(?:\.\d{1,9})?"
    return re.compile(text.replace("COUNT", count).replace("TIME", time), re.IGNORECASE | re.ASCII)


_BAR = _pattern(  # " 45%|████▌     | 45/100 [00:10<00:12,  4.50it/s" or, with no total, "45it [00:10,  4.50it/s"
    r"(?<![\d.])(?P<step>\d{1,12}(?:\.\d+)?[kM]?)(?:/(?P<total>\d{1,12}(?:\.\d+)?[kM]?|\?)| ?[a-z]{1,12}) "
    r"\[\d+:[\d:]+(?:<[\d:?]+)?(?:, +(?:(?P<rate>TIME[kM]?)|\?) ?(?P<unit>[a-z ]+/ ?[a-z]+))?"
)
_BAR_UNITS = ("it", "iter", "iters", "step", "steps", "batch", "batches", "update", "updates")
_TORCHTUNE = _pattern(r"\d+\|(?P<step>COUNT)\|Loss")  # the bar's label: epoch, step and loss
_ULTRALYTICS_LABEL = _pattern(r"\s*(?P<epoch>COUNT)/(?P<last_epoch>COUNT) +[\d.]+G ")

# Each has a text that the line must hold, which saves the search; its pattern; and what is known of the program.
_IN_BATCHES = StepLine("", 0, scope="epoch", counts=BATCHES, says_training=True)
_PROGRAMS = (
    (  # Epoch 2/32 ━━━━━╺━━━━━ 12/60 0:00:02 • 0:00:10 4.91it/s
        "•",
        _pattern(r"Epoch (?P<epoch>COUNT)(?:/(?P<last_epoch>COUNT)|/-\d)? \D*(?P<step>COUNT)/(?P<total>COUNT)?"),
        _IN_BATCHES._replace(form="lightning", first_epoch=0),
    ),
    (  # 12/60 ━━━━━━━━ 9s 204ms/step - loss: 0.31, or before Keras 3, 12/60 [==>....] - ETA: 9s - loss: 0.31
        "",
        _pattern(r"^\s*(?P<step>COUNT)/(?:(?P<total>COUNT) (?:━+|\[[=>.]+\])|Unknown) .*loss"),
        _IN_BATCHES._replace(form="keras", first_epoch=1),
    ),
    (  # 3/100  2.1G  1.2  0.9  1.1  31  640: 20% ━━──────── 12/60 4.9it/s 2.4s<9.8s
        "G ",
        _pattern(_ULTRALYTICS_LABEL.pattern.join(("^", r".*% \D*(?P<step>COUNT)/(?P<total>COUNT) "))),
        _IN_BATCHES._replace(form="ultralytics", first_epoch=1),
    ),
    (  # iteration  120/  5000 | consumed samples: 3840 | elapsed time per iteration (ms): 812.4 |
        "per iteration",
        _pattern(r"iteration +(?P<step>COUNT)/ *(?P<total>COUNT) \|"),
        StepLine("megatron", 0, scope="job", counts=OPTIMIZER_STEPS, says_training=True),
    ),
    (  # Train: 3 [ 150/1251 ( 12%)]  Loss: 4.21 (4.30)  Time: 0.412s
        "Train: ",
        _pattern(r"Train: (?P<epoch>COUNT) \[ *(?P<step>COUNT)/(?P<total>COUNT) \("),
        _IN_BATCHES._replace(form="timm", first_epoch=0, counts=OPTIMIZER_STEPS),
    ),
    (  # Train Epoch: 1 [640/60000 (1%)], from PyTorch's MNIST example
        "Train Epoch",
        _pattern(r"Train Epoch: (?P<epoch>COUNT) \[ *(?P<step>COUNT)/(?P<total>COUNT) \("),
        _IN_BATCHES._replace(form="mnist", counts=SAMPLES),
    ),
    (  # Epoch: [3][ 120/5005], from PyTorch's ImageNet example and the many scripts that descend from it
        "Epoch: [",
        _pattern(r"Epoch: \[(?P<epoch>COUNT)(?:/(?P<last_epoch>COUNT))?\] *\[ *(?P<step>COUNT)/ *(?P<total>COUNT)\]"),
        _IN_BATCHES._replace(form="imagenet", first_epoch=0),
    ),
    (  # iter 120: loss 2.4107, time 312.45ms
        ", time ",
        _pattern(r"^iter (?P<step>COUNT): loss \S+, time"),
        StepLine("nanogpt", 0, scope="job", counts=OPTIMIZER_STEPS, says_training=True),
    ),
)
_IS_WHOLE = r"(?!\.\d|[%a-z]|:\d\d| ?ms\b)"  # the number is not the start of a decimal, a time or a word
_WORD_THEN_STEP = _pattern(  # "step 120/5000", "Iter [120/5000]", "'global_step': 120"
    r"(?<![a-z_-])(?<!s/)(?<!per )(?P<word>global[ _]?step|train_step|step|iter|batch|(?:num_)?update|it\b)"
    r"(?:ation|_idx|_num|\(train\))?(?P<plural>s)?['\"]?[ :=#\[(]{1,12}(?P<step>COUNT)"
    rf"(?: {{0,8}}(?:/|of) {{0,8}}(?P<total>COUNT))?{_IS_WHOLE}"
)
_STEP_THEN_WORD = _pattern(r"(?<![\d.,])(?P<step>COUNT) ?/ {0,8}(?P<total>COUNT) (?P<word>batch|step|iter)")
_BRACKETS = _pattern(  # "[3/25][120/1583]", "Epoch(train) [3][120/5005]", "Epoch 3 [120/5005]"
    r"(?:\[ *|epoch:? *)(?P<epoch>COUNT)(?:/(?P<last_epoch>COUNT))?\]?,? *\[ *(?P<step>COUNT)/ *(?P<total>COUNT)\]"
)
_EPOCH = _pattern(r"\bepoch['\"]?[ :=#\[(]{0,8}(?P<epoch>COUNT)(?!\.\d)(?: ?(?:/|of) ?(?P<last_epoch>COUNT))?")
_EPOCH_HEADING = _pattern(rf"[\s=*#-]*(?:start(?:ing)? )?{_EPOCH.pattern}[\s=*#:.\])-]*")
_TRAINING = _pattern(r"train|epoch|\bsteps?\b|\biter|loss|fine-?tun")
_OTHER_WORK = _pattern(
    r"(?<![a-z])(?:(?:eval|val|valid|test|dev|map|sav(?:e|ed|ing)|warm-?up|max|total|every|best)(?![a-z])"
    r"|evaluat|validat|testing|sanity|predict|infer|generat|sampling|(?:down|up)?load|fetch|tokeniz|processing|preprocess|filter"
    r"|cach|scan|extract|packing|convert|resum|checkpoint|finding|encod)"
)
_LOSS = _pattern(
    r"(?<![a-z_/-])(?<!val )(?<!eval )(?<!test )(?<!valid )(?<!best )(?<!validation )"
    r"(?:(?:train|training|total|step|avg|lm)[_/ ])?loss(?:_step|/train)?['\"]?[ :=(]{1,8}['\"]?(?:tensor\()?"
    r"(?P<value>-?(?:nan|inf(?:inity)?)\b|-?\d+\.?\d*(?:e[-+]?\d+)?)"
)
# Trainer leaves NaN losses out of its mean, so it logs a loss of 0 when all are NaN.
_TRAINER_NAN = _pattern(r"'loss': '?0(?:\.0)?'?, 'grad_norm': '?nan")
_STEP_TIMES = (  # each with the seconds of its unit
    (_pattern(r"(TIME) ?ms/(?:step|it|batch)"), 0.001),
    (_pattern(r"(?:ms/batch|per iteration \(ms\):) +(TIME)"), 0.001),
    (_pattern(r"(?:, time|\bdt:?|step[_ ]time:?|iter time:) (TIME) ?ms"), 0.001),
    (_pattern(r"(TIME) ?s(?:ec)?/(?:step|it|batch)"), 1),
    (_pattern(r"\sTime:? +(TIME)(?:s, | \()"), 1),
)
_STEP_RATE = _pattern(r"(TIME) ?(?:it|steps?)/s")
_CLOCK = re.compile(r"\d[-/]\d\d[ T](\d\d):(\d\d):(\d\d(?:[.,]\d{1,6})?)")
WORDS_BEFORE_CHARS = 40  # so much of the text before a step says what it is a step of. The rest is the logger's


def parse_step(line: str) -> StepLine | Epoch | None:
    """Return the training step or the start of an epoch that a line shows. Evaluations and downloads give None."""
    if " [" in line and (bar := _BAR.search(line)):
        return _from_bar(line, bar)
    for needed_text, pattern, known in _PROGRAMS:
        if needed_text in line and (match := pattern.search(line)):
            return _from_match(line, match, known)
    if heading := _EPOCH_HEADING.fullmatch(line):
        return Epoch(_count(heading["epoch"]) or 0, _count(heading["last_epoch"]))
    return _from_words(line)


def parse_loss(line: str) -> float | None:
    """Return the training loss on a line, which may be NaN or infinite."""
    if "oss" not in line or not (match := _LOSS.search(line)):
        return None
    return math.nan if _TRAINER_NAN.search(line) else float(match["value"])


def _from_bar(line: str, bar: re.Match[str]) -> StepLine | Epoch | None:
    """Return the step of a tqdm bar, or the epoch if that is what the bar counts."""
    label, postfix = re.sub(r" *\d+%\|.*", "", line[: bar.start()]).strip(" :|"), line[bar.end() :]
    step, total = int(_scaled(bar["step"]) or 0), int(_scaled(bar["total"]) or 0) or None
    first_unit, _, second_unit = (bar["unit"] or "it/s").replace(" ", "").partition("/")
    unit, rate = second_unit if first_unit == "s" else first_unit, _scaled(bar["rate"])
    if unit.startswith("epoch") or label.lower() in ("epoch", "epochs"):
        return Epoch(step, total - 1 if total else None, first=0) if step != total else None
    says_training = bool(_TRAINING.search(label) or "loss" in postfix)
    epoch = _EPOCH.search(label) or _ULTRALYTICS_LABEL.match(label)
    if unit not in _BAR_UNITS or _names_other_work(label) or (label and not says_training and not epoch):
        return None
    step_s = (rate if first_unit == "s" else 1 / rate) if rate else None
    found = StepLine("bar", step, total, step_s=step_s, says_training=says_training)
    if torchtune := _TORCHTUNE.match(label):
        step = _count(torchtune["step"]) or 0
        return found._replace(form="torchtune", step=step, total=None, scope="job", counts=OPTIMIZER_STEPS)
    if epoch:
        found = found._replace(epoch=_count(epoch["epoch"]), last_epoch=_count(epoch["last_epoch"]), says_training=True)
        return found._replace(first_epoch=0, counts=BATCHES) if "v_num" in postfix else found  # Lightning's
    if label.lower() == "steps":  # the scripts of diffusers and kohya
        return found._replace(scope="job", counts=OPTIMIZER_STEPS)
    return found


def _from_words(line: str) -> StepLine | None:
    """Return the step in a line of an unknown program, such as "Epoch [3/10], Step [120/600], Loss: 0.21"."""
    says_training = "loss" in line.lower() or "train" in line.lower()
    with_word = (match for match in _WORD_THEN_STEP.finditer(line) if match["total"] or not match["plural"])
    match = next(with_word, None) or _STEP_THEN_WORD.search(line) or (_BRACKETS.search(line) if says_training else None)
    if match is None or _names_other_work(line[: match.start()][-WORDS_BEFORE_CHARS:]):
        return None
    word = (match.groupdict().get("word") or "batch").lower()
    known = StepLine(word, 0, says_training=says_training)
    if word == "batch":
        known = known._replace(scope="epoch", counts=BATCHES)
    elif word.startswith("global"):
        known = known._replace(scope="job")
    if epoch := _EPOCH.search(line):
        known = known._replace(epoch=_count(epoch["epoch"]), last_epoch=_count(epoch["last_epoch"]))
    return _from_match(line, match, known)


def _names_other_work(label: str) -> bool:
    """Return whether the text before a count names work such as an evaluation. The metrics in it do not count."""
    before_metrics = label.lower().partition("loss")[0].removesuffix("best ").removesuffix("total ")
    return bool(_OTHER_WORK.search(before_metrics))


def _from_match(line: str, match: re.Match[str], known: StepLine) -> StepLine:
    """Return `known` with the numbers that a pattern matched, and with the times that the line states."""
    numbers = {name: _count(text) for name, text in match.groupdict().items() if text and name in StepLine._fields}
    clock = _CLOCK.search(line, 0, match.start())
    clock_s = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3].replace(",", ".")) if clock else None
    return known._replace(**numbers, step_s=_stated_step_s(line), clock_s=clock_s)  # type: ignore[arg-type]


def _stated_step_s(line: str) -> float | None:
    """Return the seconds that a step takes, if the line says so."""
    for pattern, unit_s in _STEP_TIMES:
        if match := pattern.search(line):
            return float(match[1]) * unit_s or None
    rate = _STEP_RATE.search(line)
    return 1 / float(rate[1]) if rate and float(rate[1]) else None


def _count(text: str | None) -> int | None:
    return int(text.replace(",", "")) if text else None


def _scaled(text: str | None) -> float | None:
    """Return the value of one of tqdm's numbers, such as "120" or "1.20k". Its "?" gives None."""
    if text is None or text == "?":
        return None
    return float(text.rstrip("kKmM")) * {"k": 1e3, "m": 1e6}.get(text[-1].lower(), 1)
