"""Write the JSON Schemas in gputop/schemas/ from the records: python -m scripts.make_schemas"""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from gputop import samples
from gputop.advisor.accounting.waste import CAUSES
from gputop.advisor.advice import Advice, Severity
from gputop.advisor.gpu_choice.ranking import Option, Ranking
from gputop.advisor.serving.cost import TokenCost
from gputop.advisor.serving.log import QUANTILES
from gputop.advisor.serving.traffic import COUNTERS
from gputop.advisor.session.marks import Mark
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.throughput import Throughput
from gputop.recording.snapshot import codec
from gputop.recording.snapshot.decoder import MAX_GPUS, MAX_ITEMS, MAX_NESTED_RECORDS, MAX_TIME_S, limits
from gputop.render.json_report import host as report
from gputop.render.json_report import probe, server

FOLDER = Path(__file__).parent.parent / "gputop/schemas"
DIALECT = "https://json-schema.org/draft/2020-12/schema"
Schema = dict[str, Any]
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_LARGEST_EXACT = 2**53  # limits beyond this mean nothing to most readers of JSON


def _of(hint: Any, name: str = "") -> Schema:
    """A type hint's schema. A field's `name` adds the range that the reader holds it to."""
    if get_origin(hint) is Literal:
        return {"enum": list(get_args(hint))}
    if get_origin(hint) is tuple and get_args(hint)[0] is samples.EarlierModel:
        return _array(_row(samples.EarlierModel), MAX_NESTED_RECORDS)
    if get_origin(hint) is tuple:
        return _array(_of(get_args(hint)[0], name))
    options = get_args(hint) or (hint,)
    if get_origin(options[0]) is Literal:
        return {"enum": [*get_args(options[0]), None]}
    schema: Schema = {"type": [_TYPES[each] for each in options] if len(options) > 1 else _TYPES[hint]}
    if name and options[0] in (int, float):
        ends = zip(("minimum", "maximum"), limits(name))
        schema |= {end: value for end, value in ends if abs(value) < _LARGEST_EXACT}
    return schema


def _fields(kind: Any, without: str = "") -> Schema:
    return {name: _of(hint, name) for name, hint in get_type_hints(kind).items() if name not in without.split()}


def _all(hint: Any, names: str) -> Schema:
    return dict.fromkeys(names.split(), _of(hint))


def _object(properties: Schema, required: list[str] | None = None) -> Schema:
    return {"type": "object", "required": list(properties) if required is None else required, "properties": properties}


def _array(items: Schema, most: int | None = None) -> Schema:
    return {"type": "array", "items": items} | ({"maxItems": most} if most else {})


def _or_null(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}


def _record(kind: Any) -> Schema:
    return _object(_fields(kind), [name for name in kind._fields if name not in kind._field_defaults])


def _row(kind: Any) -> Schema:
    items = [{"title": name, **field} for name, field in _fields(kind).items()]
    return {"type": "array", "minItems": len(kind._fields) - len(kind._field_defaults), "prefixItems": items}


def snapshot_schema() -> Schema:
    crc, count = {"crc": {"type": "integer", "minimum": 0, "maximum": 2**32 - 1}}, {"type": "integer", "minimum": 0}
    columns = {
        part: _array(_of(str)) | {"prefixItems": [{"const": name} for name in kind._fields]}
        for part, kind in codec.ROWS.items()
    }
    parts = {
        "host": _record(samples.Host),
        "devices": _array(_record(samples.Device), MAX_GPUS),
        "status": _array(_of(samples.Status), MAX_GPUS),
        "health": _array(_row(samples.Health), MAX_GPUS),
        "mig": _array(_array(_record(samples.MigInstance), MAX_GPUS), MAX_GPUS),
        "readings": _array(_or_null(_row(samples.Reading)), MAX_GPUS),
        "usage": _array(_row(samples.Usage), MAX_ITEMS),
        "placements": _array(_row(samples.Placement), MAX_ITEMS),
        "load": _row(samples.HostLoad),
    }
    header = {"schema": {"enum": [codec.SCHEMA, codec.FLEET_SCHEMA]}, "gputop": _of(str), **_fields(samples.Origin)}
    sample = {
        "t": {"type": "number", "minimum": 0, "exclusiveMaximum": MAX_TIME_S},
        "on": _of(str),
        "full": {"const": True},
        "header": crc["crc"],
        **parts,
        "processes": _array(_record(samples.Process), MAX_ITEMS),
        "events": _array(_record(samples.Event), MAX_ITEMS),
        **{name: _array(_record(kind), MAX_ITEMS) for name, kind in codec.OPTIONAL_PARTS.items()},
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
    now = _fields(samples.Reading, without="throttle_mask energy_j") | _fields(samples.Health)
    now["memory_total_bytes"] = _fields(samples.Device)["memory_total_bytes"]
    now["throttle"] = _or_null(_array({"enum": list(samples.THROTTLE_REASONS.values())}))
    summary = {
        "samples": _of(int),
        "util_pct_mean": _of(float | None, "util_pct"),
        "memory_used_bytes_max": _of(int | None),
        **_all(float | None, "power_w_mean energy_j"),
        "energy_estimated": _of(bool | None),
        "phase_s": {"type": ["object", "null"], "propertyNames": _of(PhaseName), "additionalProperties": _of(float)},
    }
    return _object(
        {
            **_all(str | None, "host catalog_id price_source"),
            **_fields(samples.Device, without="memory_total_bytes"),
            "status": _of(samples.Status),
            "phase": _of(PhaseName),
            "peaks": _or_null(_object(_all(float | None, " ".join(report.PEAKS)))),
            "usd_per_hour": _of(float | None),
            "mig": _array(_object(_fields(samples.MigInstance))),
            "now": _object(now),
            "summary": _object(summary),
        }
    )


def _process() -> Schema:
    placed, usage = _fields(samples.Placement), _fields(samples.Usage)
    return _object(
        {
            **_fields(samples.Process, without="ancestors git_commit group name traits"),
            "pid": _of(int | None),
            **{name: placed[name] for name in ("gpu", "gpu_instance", "kind", "attribution")},
            **{f"gpu_{name}": placed[name] for name in ("memory_bytes", "util_pct")},
            **{name: usage[name] for name in ("cpu_pct", "workers_cpu_pct", "rss_bytes")},
            "gpu_uuid": _of(str | None),
            "parent_pid": _of(int | None),
        }
    )


def _probe() -> Schema:
    facts, counts = _fields(samples.ProbeFacts), _fields(samples.ProbeCounts)
    timing = _all(int, "steps timed_steps") | _all(float | None, "step_s paused_s")
    timing |= {f"{name}_pct": _of(float | None, "share_pct") for name in probe.STEP_PARTS}
    rank = {name: facts.pop(name) for name in probe.RANK_FACTS} | timing
    facts["batch_shape"] = _or_null(facts["batch_shape"])
    set_up = {name: facts[name] for name in probe.EARLIER_MODEL_FACTS}
    facts["earlier_models"] = _array(_object(timing | set_up | _fields(Throughput)))
    memory = {name: counts[name] for name in (*probe.PEAKS, *probe.TOTALS)}
    return _object(timing | facts | _fields(Throughput) | memory | {"ranks": _array(_object(rank))})


def _server() -> Schema:
    counts = _fields(samples.ServerCounts)
    gauges = {name: counts[name] for name in server.GAUGES}
    traffic = {"span_s": _of(float)} | {name: counts[name] for name in COUNTERS} | _fields(TokenCost)
    traffic |= {f"{name}_per_s": _of(float | None) for name in server.RATES}
    timed = ("first_token", "between_tokens")
    traffic |= {f"{what}_{name}_s_estimate": _of(float | None) for what in timed for name in QUANTILES}
    peaks = {f"{name}_max": _of(float | None) for name in server.PEAKS}
    state = {"status": {"enum": ["ok", "stale"]}, "reason": _of(str | None), "restarts": _of(int)}
    parts = {"now": _object(gauges | traffic), "summary": _object(traffic | peaks)}
    return _object(_fields(samples.ServerFacts, without=" ".join(server.HISTOGRAM_EDGES)) | state | parts)


def _waste() -> Schema:
    hours = {"type": "object", "propertyNames": {"enum": list(CAUSES)}, "additionalProperties": _of(float)}
    figures = _all(float, "gpu_hours unjudged_gpu_hours standby_gpu_hours") | {"causes_gpu_hours": hours}
    figures |= _all(float | None, "usd wasted_gpu_hours wasted_usd wasted_pct wasted_gpus_now wasted_usd_per_hour")
    finding = _all(str, "rule title") | _all(str | None, "action host") | {"severity": _of(Severity)}
    job = {
        "id": _of(str),
        **_all(str | None, "name command user slurm_job"),
        "parts": _array(_object(_all(str, "host job"))),
        "gpu_count": _of(int),
        "from_s": _of(float),
        "until_s": _of(float | None),
        "finding": _or_null(_object(finding | {"gpus": _array(_of(int))})),
    }
    return _object(
        {
            "basis": _of(str),
            "ranked_by": {"enum": ["wasted_usd", "wasted_gpu_hours"]},
            "list_prices": _of(bool),
            "total": _object(figures),
            "without_job": _object(figures),
            "jobs": _array(_object(job | figures)),
            "jobs_left_out": _of(int),
            "users": _array(_object({"user": _of(str | None)} | figures)),
            "gpus": _array(_object({"host": _of(str), "index": _of(int)} | figures)),
        }
    )


def report_schema() -> Schema:
    estimate, advice_hints = (
        _object(_all(float, "value low high")),
        get_type_hints(Advice, None, {"Ranking": Ranking, "Option": Option}),
    )
    on_gpus = {"host": _of(str | None), "gpus": _array(_of(int)), "gpu_uuids": _array(_of(str | None))}
    for_whom = on_gpus | {"job": _of(str | None)} | _all(float | None, "from_s until_s")
    job = on_gpus | {
        "id": _of(str),
        **_all(str | None, "name command slurm_job git_commit"),
        "pids": _array(_of(int)),
        "phase": _of(PhaseName),
        "ended_s": _of(float | None),
        "probe": _or_null(_probe()),
        "server": {"oneOf": [{"$ref": "#/properties/servers/items"}, {"type": "null"}]},
    }
    advice = for_whom | {
        **{name: _of(advice_hints[name]) for name in ("rule", "title", "evidence", "action", "confidence", "grade")},
        "severity": _of(Severity),
        "server": _of(str | None),
        "suggest": {"type": "object", "additionalProperties": _of(str | float)},
        "effect": {"type": "object", "additionalProperties": estimate},
    }
    option = {
        "kind": _of(get_type_hints(Option)["kind"]),
        **_all(str, "label catalog_id"),
        **_all(str | None, "mig_profile price_source price_date"),
        **_all(float | None, "usd_per_hour memory_gb"),
        "gpu_count": _of(int),
        "price_offers": _of(int | None),
        "picked": _of(bool),
        "speedup": estimate,
        "cost_factor": _or_null(estimate),
        "gpu_hours_factor": estimate,
        "loses": _array(_object(_all(str, "what detail") | {"may_matter": _of(bool)})),
    }
    choice = for_whom | {
        "ranked_by": {"enum": ["cost_factor", "gpu_hours_factor"]},
        "one_job_assumed": _of(bool),
        "options": _array(_object(option)),
        "left_out": _object(_all(int, "too_small unpriced over_budget")),
    }
    commits = {"git_commits": _array(_object(_all(str, "job commit")))}
    whole = {
        "schema": {"const": report.SCHEMA},
        "gputop": _of(str),
        **_all(bool, "simulated clock_assumed"),
        "log_format": _of(str | None),
        "provenance": _object(_all(str | None, "gputop host driver cuda") | commits),
        **_all(float | None, "time_s duration_s"),
        "hosts": _array(
            _object(_fields(samples.Host, without="work_has_left") | {"now": _object(_fields(samples.HostLoad))})
        ),
        "gpus": _array(_gpu()),
        "processes": _array(_process()),
        "jobs": _array(_object(job)),
        "servers": _array(_server()),
        "advice": _array(_object(advice)),
        "choices": _array(_object(choice)),
        "events": _array(_object({"at_s": _of(float | None)} | _fields(samples.Event))),
        "marks": _array(_object(_fields(Mark, without="names_gpus") | _all(float | None, "at_s time_s"))),
        "notes": _array(_of(str)),
    }
    run = {"command": _of(str), "pid": _of(int), "exit_status": _of(int | None), "signal": _of(str | None)}
    optional = {"run": _object(run | {"duration_s": _of(float | None)}), "waste": _waste()}
    about = "What `gputop --json` and `gputop advise --json` print. Unknown is null."
    return {"$schema": DIALECT, "title": report.SCHEMA, "description": about, **_object(whole | optional, list(whole))}


def _text(value: Any, indent: str = "") -> str:
    """JSON with a line for each field."""
    flat = json.dumps(value)
    if len(flat) <= 100 or not any(map(flat[1:].__contains__, "{[")):
        return flat
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _text(item, inner) for item in value) + f"\n{indent}]"
    return "{\n" + ",\n".join(f'{inner}"{key}": {_text(item, inner)}' for key, item in value.items()) + f"\n{indent}}}"


SCHEMAS = {"snapshot": snapshot_schema, "report": report_schema}

if __name__ == "__main__":
    for name, schema in SCHEMAS.items():
        (FOLDER / f"{name}.schema.json").write_text(_text(schema()) + "\n")
