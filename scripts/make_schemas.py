"""Write the JSON Schemas in gputop/schemas/ from the records: python -m scripts.make_schemas"""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from gputop import samples
from gputop.advisor.accounting.ledger import CAUSES
from gputop.advisor.advice import Advice, Severity
from gputop.advisor.gpu_choice.ranking import Option, Ranking
from gputop.advisor.serving.cost import TokenCost
from gputop.advisor.serving.log import QUANTILES
from gputop.advisor.serving.traffic import COUNTERS
from gputop.advisor.session import settings
from gputop.advisor.session.marks import Mark
from gputop.advisor.session.model_figures import ModelFigures
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.throughput import Throughput
from gputop.recording.snapshot import codec
from gputop.recording.snapshot.decoder import MAX_GPUS, MAX_ITEMS, MAX_NESTED_RECORDS, MAX_TIME_S, limits
from gputop.render.json_report import host as report
from gputop.render.json_report import probe, server
from gputop.samples.progress import JobProgress
from gputop.samples.settings import Setting
from gputop.samples.stacks import Place

FOLDER = Path(__file__).parent.parent / "gputop/schemas"
DIALECT = "https://json-schema.org/draft/2020-12/schema"
Schema = dict[str, Any]
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_MAX_ONE_LINE_CHARS = 100
_LARGEST_EXACT = 2**53  # limits beyond this mean nothing to most readers of JSON


def _schema_of(hint: Any, name: str = "") -> Schema:
    """Return the schema of a type hint. For a number, the field's `name` adds the range that the decoder allows."""
    if get_origin(hint) is Literal:
        return {"enum": list(get_args(hint))}
    if get_origin(hint) is tuple:
        item_type = get_args(hint)[0]
        is_record = hasattr(item_type, "_fields")
        return _array(_row(item_type), MAX_NESTED_RECORDS) if is_record else _array(_schema_of(item_type, name))
    options = get_args(hint) or (hint,)  # of a union, such as `int | None`
    if get_origin(options[0]) is Literal:
        return {"enum": [*get_args(options[0]), None]}
    schema: Schema = {"type": [_TYPES[option] for option in options] if len(options) > 1 else _TYPES[hint]}
    return schema | _range_of(name) if name and options[0] in (int, float) else schema


def _range_of(field_name: str) -> Schema:
    """Return the minimum and maximum that the decoder allows for a field, as far as JSON can state them exactly."""
    ends = zip(("minimum", "maximum"), limits(field_name))
    return {end: value for end, value in ends if abs(value) < _LARGEST_EXACT}


def _properties_of(record_type: Any, without: str = "") -> Schema:
    """Return the schema of each field of a NamedTuple, but for those named in `without`, separated by spaces."""
    return {
        name: _schema_of(hint, name)
        for name, hint in get_type_hints(record_type).items()
        if name not in without.split()
    }


def _properties_of_type(hint: Any, names: str) -> Schema:
    """Return properties that all have one type. Their `names` are separated by spaces."""
    return dict.fromkeys(names.split(), _schema_of(hint))


def _object(properties: Schema, required: list[str] | None = None) -> Schema:
    """Return the schema of an object. All its properties are required, unless `required` lists which."""
    return {"type": "object", "required": list(properties) if required is None else required, "properties": properties}


def _array(items: Schema, max_items: int | None = None) -> Schema:
    return {"type": "array", "items": items} | ({"maxItems": max_items} if max_items else {})


def _or_null(schema: Schema) -> Schema:
    """Return the schema with null allowed too."""
    return schema | {"type": [schema["type"], "null"]}


def _record(record_type: Any) -> Schema:
    """Return the schema of a NamedTuple that is stored as an object, in which fields with defaults may be left out."""
    return _object(
        _properties_of(record_type), [name for name in record_type._fields if name not in record_type._field_defaults]
    )


def _row(record_type: Any) -> Schema:
    """Return the schema of a NamedTuple that is stored as an array, which may end before the fields with defaults."""
    items = [{"title": name, **field} for name, field in _properties_of(record_type).items()]
    return {
        "type": "array",
        "minItems": len(record_type._fields) - len(record_type._field_defaults),
        "prefixItems": items,
    }


def snapshot_schema() -> Schema:
    """Return the schema of one line of a snapshot: its header, a sample, or its trailer."""
    crc = {"crc": {"type": "integer", "minimum": 0, "maximum": 2**32 - 1}}
    count = {"type": "integer", "minimum": 0}
    columns = {
        part: _array(_schema_of(str)) | {"prefixItems": [{"const": name} for name in record_type._fields]}
        for part, record_type in codec.ROWS.items()
    }
    parts = {
        "host": _record(samples.Host),
        "devices": _array(_record(samples.Device), MAX_GPUS),
        "status": _array(_schema_of(samples.Status), MAX_GPUS),
        "health": _array(_row(samples.Health), MAX_GPUS),
        "mig": _array(_array(_record(samples.MigInstance), MAX_GPUS), MAX_GPUS),
        "readings": _array(_or_null(_row(samples.Reading)), MAX_GPUS),
        "usage": _array(_row(samples.Usage), MAX_ITEMS),
        "placements": _array(_row(samples.Placement), MAX_ITEMS),
        "load": _row(samples.HostLoad),
    }
    header = {
        "schema": {"enum": [codec.SCHEMA, codec.FLEET_SCHEMA]},
        "gputop": _schema_of(str),
        **_properties_of(samples.Origin),
    }
    sample = {
        "t": {"type": "number", "minimum": 0, "exclusiveMaximum": MAX_TIME_S},
        "on": _schema_of(str),
        "full": {"const": True},
        "header": crc["crc"],
        **parts,
        "processes": _array(_record(samples.Process), MAX_ITEMS),
        "events": _array(_record(samples.Event), MAX_ITEMS),
        **{name: _array(_record(record_type), MAX_ITEMS) for name, record_type in codec.OPTIONAL_PARTS.items()},
    }
    sha256 = {"type": "string", "pattern": "^[0-9a-f]{64}$"}
    trailer = {"end": {"const": True}, "samples": count, "bytes": count, "sha256": sha256}
    lines = {
        "header": _object(header | {"columns": _object(columns)} | crc, ["schema", "gputop", "simulated", "columns"]),
        "sample": _object(sample | crc, ["t"]) | {"dependentRequired": {"full": list(parts)}},
        "trailer": _object(trailer | crc, ["end", "samples", "sha256"]),
    }
    about = "One line of a snapshot. An array may end early: what is left out is unknown."
    kinds = [{"$ref": f"#/$defs/{name}"} for name in lines]
    return {"$schema": DIALECT, "title": codec.SCHEMA, "description": about, "oneOf": kinds, "$defs": lines}


def _gpu() -> Schema:
    """Return the schema of an entry in a report's "gpus"."""
    now = _properties_of(samples.Reading, without="throttle_mask energy_j util_samples_age_ms") | _properties_of(
        samples.Health
    )
    now["memory_total_bytes"] = _properties_of(samples.Device)["memory_total_bytes"]
    now["throttle"] = _or_null(_array({"enum": list(samples.THROTTLE_REASONS.values())}))
    summary = {
        "samples": _schema_of(int),
        "util_pct_mean": _schema_of(float | None, "util_pct"),
        "busy_util_pct_mean": _schema_of(float | None, "util_pct"),
        "busy_power_w_mean": _schema_of(float | None, "power_w"),
        "memory_used_bytes_max": _schema_of(int | None),
        **_properties_of_type(float | None, "power_w_mean energy_j"),
        "energy_estimated": _schema_of(bool | None),
        "phase_s": {
            "type": ["object", "null"],
            "propertyNames": _schema_of(PhaseName),
            "additionalProperties": _schema_of(float),
        },
    }
    return _object(
        {
            **_properties_of_type(str | None, "host catalog_id price_source"),
            **_properties_of(samples.Device, without="memory_total_bytes"),
            "status": _schema_of(samples.Status),
            "phase": _schema_of(PhaseName),
            "peaks": _or_null(_object(_properties_of_type(float | None, " ".join(report.PEAKS)))),
            "usd_per_hour": _schema_of(float | None),
            "mig": _array(_object(_properties_of(samples.MigInstance))),
            "now": _object(now),
            "summary": _object(summary),
        }
    )


def _process() -> Schema:
    """Return the schema of an entry in a report's "processes"."""
    placement, usage = _properties_of(samples.Placement), _properties_of(samples.Usage)
    return _object(
        {
            **_properties_of(samples.Process, without="ancestors git_commit group name traits"),
            "pid": _schema_of(int | None),
            **{name: placement[name] for name in ("gpu", "gpu_instance", "kind", "attribution")},
            **{f"gpu_{name}": placement[name] for name in ("memory_bytes", "util_pct")},
            **{name: usage[name] for name in ("cpu_pct", "workers_cpu_pct", "rss_bytes")},
            "gpu_uuid": _schema_of(str | None),
            "parent_pid": _schema_of(int | None),
        }
    )


def _probe() -> Schema:
    """Return the schema of a job's "probe"."""
    facts, counts = _properties_of(samples.ProbeFacts), _properties_of(samples.ProbeCounts)
    timing = _properties_of_type(int, "steps timed_steps") | _properties_of_type(float | None, "step_s paused_s")
    timing |= {f"{name}_pct": _schema_of(float | None, "share_pct") for name in probe.STEP_PARTS}
    rank = {name: facts.pop(name) for name in probe.RANK_FACTS} | timing
    facts["batch_shape"] = _or_null(facts["batch_shape"])
    set_up = {name: facts[name] for name in probe.EARLIER_MODEL_FACTS}
    facts["earlier_models"] = _array(_object(timing | set_up | _properties_of(Throughput)))
    memory = {name: counts[name] for name in (*probe.PEAKS, *probe.TOTALS)}
    return _object(timing | facts | _properties_of(Throughput) | memory | {"ranks": _array(_object(rank))})


def _profile() -> Schema:
    """Return the schema of a job's "profile"."""
    line = _properties_of(Place) | {"share_pct": _schema_of(float, "share_pct")}
    main_line = line | {"gpu_waits_pct": _schema_of(float | None, "gpu_waits_pct")}
    totals = {"samples": _schema_of(int), "sampled_s": _schema_of(float)}
    return _object(totals | {"lines": _array(_object(main_line)), "worker_lines": _array(_object(line))})


def _server() -> Schema:
    """Return the schema of an entry in a report's "servers"."""
    counts = _properties_of(samples.ServerCounts)
    gauges = {name: counts[name] for name in server.GAUGES}
    traffic = {"span_s": _schema_of(float)} | {name: counts[name] for name in COUNTERS} | _properties_of(TokenCost)
    traffic |= {f"{name}_per_s": _schema_of(float | None) for name in server.RATES}
    timed = ("first_token", "between_tokens")
    traffic |= {f"{what}_{name}_s_estimate": _schema_of(float | None) for what in timed for name in QUANTILES}
    peaks = {f"{name}_max": _schema_of(float | None) for name in server.PEAKS}
    state = {"status": {"enum": ["ok", "stale"]}, "reason": _schema_of(str | None), "restarts": _schema_of(int)}
    parts = {"now": _object(gauges | traffic), "summary": _object(traffic | peaks)}
    return _object(_properties_of(samples.ServerFacts, without=" ".join(server.HISTOGRAM_EDGES)) | state | parts)


def _waste() -> Schema:
    """Return the schema of a fleet's "waste"."""
    hours = {"type": "object", "propertyNames": {"enum": list(CAUSES)}, "additionalProperties": _schema_of(float)}
    figures = _properties_of_type(float, "gpu_hours unjudged_gpu_hours standby_gpu_hours") | {"causes_gpu_hours": hours}
    figures |= _properties_of_type(
        float | None, "usd wasted_gpu_hours wasted_usd wasted_pct wasted_gpus_now wasted_usd_per_hour"
    )
    finding = (
        _properties_of_type(str, "rule title")
        | _properties_of_type(str | None, "action host")
        | {"severity": _schema_of(Severity)}
    )
    job = {
        "id": _schema_of(str),
        **_properties_of_type(str | None, "name command user slurm_job"),
        "parts": _array(_object(_properties_of_type(str, "host job"))),
        "gpu_count": _schema_of(int),
        "from_s": _schema_of(float),
        "until_s": _schema_of(float | None),
        "finding": _or_null(_object(finding | {"gpus": _array(_schema_of(int))})),
    }
    return _object(
        {
            "basis": _schema_of(str),
            "ranked_by": {"enum": ["wasted_usd", "wasted_gpu_hours"]},
            "list_prices": _schema_of(bool),
            "total": _object(figures),
            "without_job": _object(figures),
            "jobs": _array(_object(job | figures)),
            "jobs_left_out": _schema_of(int),
            "users": _array(_object({"user": _schema_of(str | None)} | figures)),
            "gpus": _array(_object({"host": _schema_of(str), "index": _schema_of(int)} | figures)),
        }
    )


_ESTIMATE = _object(_properties_of_type(float, "value low high"))
_ON_GPUS = {
    "host": _schema_of(str | None),
    "gpus": _array(_schema_of(int)),
    "gpu_uuids": _array(_schema_of(str | None)),
}
_FINDING = _ON_GPUS | {"job": _schema_of(str | None)} | _properties_of_type(float | None, "from_s until_s")


def _settings() -> Schema:
    """Return the schema of a job's "settings", which has only those that are known."""
    setting = _object(_properties_of(Setting, without="name"))
    return {"type": "object", "propertyNames": {"enum": list(settings.NAMES)}, "additionalProperties": setting}


def _progress() -> Schema:
    """Return the schema of a job's "progress"."""
    record = _properties_of(JobProgress)
    fields = {name: record[name] for name in ("total_steps", "counts", "steps_per_s", "source", "stepped_at_s")}
    estimates = dict.fromkeys(("remaining_s", "usd_to_finish"), _or_null(_ESTIMATE))
    return _object({"step": _schema_of(int)} | fields | estimates)


def _job() -> Schema:
    """Return the schema of an entry in a report's "jobs"."""
    return _object(
        _ON_GPUS
        | {
            "id": _schema_of(str),
            **_properties_of_type(str | None, "name command slurm_job git_commit"),
            "pids": _array(_schema_of(int)),
            "phase": _schema_of(PhaseName),
            "ended_s": _schema_of(float | None),
            "program": _schema_of(str | None),
            "libraries": _array(_schema_of(str)),
            "settings": _settings(),
            "ending": _or_null(_object(_properties_of_type(str, "how") | _properties_of_type(str | None, "error"))),
            "model": _or_null(_object(_properties_of(ModelFigures))),
            "progress": _or_null(_progress()),
            "profile": _or_null(_profile()),
            "probe": _or_null(_probe()),
            "server": {"oneOf": [{"$ref": "#/properties/servers/items"}, {"type": "null"}]},
        }
    )


def _advice() -> Schema:
    """Return the schema of an entry in a report's "advice"."""
    advice_hints = get_type_hints(Advice, None, {"Ranking": Ranking, "Option": Option})
    return _object(
        _FINDING
        | {
            **{
                name: _schema_of(advice_hints[name])
                for name in ("rule", "title", "evidence", "action", "confidence", "grade")
            },
            "severity": _schema_of(Severity),
            "server": _schema_of(str | None),
            "suggest": {"type": "object", "additionalProperties": _schema_of(str | float | bool)},
            "effect": {"type": "object", "additionalProperties": _ESTIMATE},
        }
    )


def _option() -> Schema:
    """Return the schema of one option in a ranking of GPUs."""
    return _object(
        {
            "kind": _schema_of(get_type_hints(Option)["kind"]),
            **_properties_of_type(str, "label catalog_id"),
            **_properties_of_type(str | None, "mig_profile price_source price_date"),
            **_properties_of_type(float | None, "usd_per_hour memory_gb"),
            "gpu_count": _schema_of(int),
            "price_offers": _schema_of(int | None),
            "picked": _schema_of(bool),
            "speedup": _ESTIMATE,
            "cost_factor": _or_null(_ESTIMATE),
            "gpu_hours_factor": _ESTIMATE,
            "loses": _array(_object(_properties_of_type(str, "what detail") | {"may_matter": _schema_of(bool)})),
        }
    )


def _choice() -> Schema:
    """Return the schema of an entry in a report's "choices"."""
    return _object(
        _FINDING
        | {
            "ranked_by": {"enum": ["cost_factor", "gpu_hours_factor"]},
            "one_job_assumed": _schema_of(bool),
            "options": _array(_option()),
            "left_out": _object(_properties_of_type(int, "too_small unpriced over_budget")),
        }
    )


def report_schema() -> Schema:
    """Return the schema of the JSON report, of one host or of a fleet."""
    commits = {"git_commits": _array(_object(_properties_of_type(str, "job commit")))}
    required = {
        "schema": {"const": report.SCHEMA},
        "gputop": _schema_of(str),
        **_properties_of_type(bool, "simulated clock_assumed"),
        "log_format": _schema_of(str | None),
        "provenance": _object(_properties_of_type(str | None, "gputop host driver cuda") | commits),
        **_properties_of_type(float | None, "time_s duration_s"),
        "hosts": _array(
            _object(
                _properties_of(samples.Host, without="work_has_left has_other_gpus")
                | {"now": _object(_properties_of(samples.HostLoad))}
            )
        ),
        "gpus": _array(_gpu()),
        "processes": _array(_process()),
        "jobs": _array(_job()),
        "servers": _array(_server()),
        "advice": _array(_advice()),
        "choices": _array(_choice()),
        "events": _array(_object({"at_s": _schema_of(float | None)} | _properties_of(samples.Event))),
        "marks": _array(
            _object(_properties_of(Mark, without="names_gpus") | _properties_of_type(float | None, "at_s time_s"))
        ),
        "notes": _array(_schema_of(str)),
    }
    run = {
        "command": _schema_of(str),
        "pid": _schema_of(int),
        "exit_status": _schema_of(int | None),
        "signal": _schema_of(str | None),
    }
    optional = {"run": _object(run | {"duration_s": _schema_of(float | None)}), "waste": _waste()}
    about = "What `gputop --json` and `gputop advise --json` print. Unknown is null."
    return {
        "$schema": DIALECT,
        "title": report.SCHEMA,
        "description": about,
        **_object(required | optional, list(required)),
    }


def _as_readable_json(value: Any, indent: str = "") -> str:
    """Write JSON with a line for each item. A value that is short, or has nothing nested in it, stays on one line."""
    one_line = json.dumps(value)
    has_nesting = "{" in one_line[1:] or "[" in one_line[1:]
    if len(one_line) <= _MAX_ONE_LINE_CHARS or not has_nesting:
        return one_line
    inner = indent + "  "
    if isinstance(value, list):
        items = ",\n".join(inner + _as_readable_json(item, inner) for item in value)
        return f"[\n{items}\n{indent}]"
    items = ",\n".join(f'{inner}"{key}": {_as_readable_json(item, inner)}' for key, item in value.items())
    return f"{{\n{items}\n{indent}}}"


SCHEMAS = {"snapshot": snapshot_schema, "report": report_schema}

if __name__ == "__main__":
    for name, schema in SCHEMAS.items():
        (FOLDER / f"{name}.schema.json").write_text(_as_readable_json(schema()) + "\n")
