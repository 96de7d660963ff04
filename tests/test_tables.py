"""Case tables, as tools write them and as people save them."""

import hashlib
import http.server
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support import json_rows, make_case, opgauge

from opgauge import OpgaugeError, load_cases
from opgauge.cases import hub
from opgauge.cases.writing import write_case_file

RELU, ADD = "((T([2, 3], f32),), {})", "((T([4], f16), 1), {'alpha': 2})"
CSV = f'op,args,model,count\naten.relu.default,"{RELU}",net,1200\naten.add.Tensor,"{ADD}",lm,3\n'
RECORDS = [
    {"op": "aten.relu.default", "args": RELU, "model": "net", "count": 1200},
    {"op": "aten.add.Tensor", "args": ADD, "model": "lm", "count": 3},
]
BARS = f"| aten.relu.default | `{RELU}` | net | 1200 |\n| aten.add.Tensor | {ADD} | lm | 3 |\n"
MARKDOWN = f"| **Op** | Args | Model | Count |\n|:--|---|---|--:|\n{BARS}"


def facts(cases):
    return [(case.op, case.args, case.count, case.calls) for case in cases]


def load(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return load_cases(folder / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeffMy shapes,,,\r\n\r\n" + CSV.replace("\n", "\r\n,,,\r\n")),
        (
            "a.csv",
            f"sep=;\nCount; Used in model ;ARGS;Operator\n1.200;net;{RELU};aten::relu\n3,0;lm;{ADD};aten.add.Tensor",
        ),
        ("a.csv", CSV.replace("1200", '"1,200"').replace("\naten.add", "\nop,args,model,count\naten.add")),
        ("a.tsv", f"op\targs\tmodel\tcnt\tnote\naten.relu\t{RELU}\tnet\t1200\tx\naten.add.Tensor\t{ADD}\tlm\t3\n"),
        ("a.txt", f"op\targs\tmodel\tcount\naten.relu\t{RELU}\tnet\t1200\naten.add.Tensor\t{ADD}\tlm\t3\n"),
        ("a.md", f"# Shapes\n\nSome words.\n\n{MARKDOWN}\nMore words.\n\n| other | table |\n|---|---|\n| 1 | 2 |\n"),
        ("a.csv", CSV.replace("1200", "1.200E+03")),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.json", json.dumps(RECORDS)),
        ("a.json", f"```json\n{json.dumps(RECORDS)}\n```\n"),
        ("a.csv", CSV.replace(", ", ",\u00a0")),
        ("a.json", json.dumps({"Cases": RECORDS}, indent=1).replace('"op"', '"OP"')),
        ("a.jsonl", "My shapes\n" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
    ],
)
def test_every_spelling_gives_the_same_cases(tmp_path, name, text):
    assert facts(load(tmp_path, name, text)) == [
        ("aten.relu.default", RELU, 1200, (("net", 1200),)),
        ("aten.add.Tensor", ADD, 3, (("lm", 3),)),
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV.replace('"', ""), "line 2: .* double quotes"),
        ("a.csv", CSV.replace(f'{RELU}"', RELU), "line 2: a double quote opens"),
        ("a.csv", CSV.replace("1200", "1.000"), "line 2: the count 1.000 could be 1 or 1000"),
        ("a.csv", CSV.replace(",3\n", ",-3\n"), "line 3: a count cannot be -3"),
        ("a.csv", CSV + "\n,,lm,4\n", "line 5: the row has no operator"),
        ("a.csv", CSV.replace("count", "operator"), "line 1: the columns 'op' and 'operator' mean the same"),
        ("a.csv", CSV.partition("\n")[2], "no header"),
        ("a.csv", f'aten.relu,"{RELU}"\n{CSV}', "line 1: a case stands above"),
        ("a.md", f"{MARKDOWN}words\n{BARS}", "line 6: these arguments are not in a table"),
        ("a.json", json.dumps([RECORDS[0], {"op": "aten.relu"}], indent=1), "line 8: the row has no arguments"),
        ("a.jsonl", f"{json.dumps(RECORDS[0])}\n\nwords\n", "line 3: expected a JSON object"),
        ("a.jsonl", f'{json.dumps(RECORDS[0])}\n{{"op": 1,}}', "line 2: not valid JSON"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
    ],
)
def test_what_is_broken_or_ambiguous_is_named(tmp_path, name, text, message):
    with pytest.raises(OpgaugeError, match=f"{name}.*{message}"):
        load(tmp_path, name, text)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "md", "json", "jsonl", "parquet"])
@settings(max_examples=25)
@given(model=st.text(st.sampled_from("=a|`'\",;<\\é [\t"), min_size=1), count=st.integers(0, 10**12))
def test_what_is_written_reads_back(tmp_path_factory, suffix, model, count):
    case = make_case("aten.gelu.default", """((T([2], f32),), {'approximate': 'a|"b'})""")
    cases = [replace(case, count=count + 7, calls=tuple(sorted({model: count, "other": 2}.items())))]
    path = tmp_path_factory.mktemp("out") / f"cases.{suffix}"
    write_case_file(cases, path)
    assert facts(load_cases(path)) == facts(cases)


def test_a_folder_keeps_its_notes_and_results_out(tmp_path, caplog):
    (tmp_path / "notes.md").write_text("# Notes\n")
    (tmp_path / "times.csv").write_text("name,seconds\na,1\n")
    (tmp_path / "cases.csv").write_text(CSV)
    assert len(load_cases(tmp_path)) == 2
    assert caplog.text.count("left out") == 2


def test_the_command_converts_and_adds_up(tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    done = opgauge("cases", tmp_path / "a.csv", "--out", tmp_path / "both.txt")
    assert "the models' calls are added up" in done.stderr
    (row,) = json_rows("cases", tmp_path / "both.txt", "--by", "model")
    assert row == {"model": "both", "cases": 2, "calls": 1203, "operators": 2, "bytes": 28824, "largest": 24}
    assert opgauge("cases", tmp_path / "a.csv", "--out", tmp_path / "a.xlsx").returncode == 2


def test_the_hubs_data_set_is_pinned_joined_and_cached(tmp_path):
    import pyarrow
    import pyarrow.parquet

    tables = {
        hub.MAIN_FILE: {
            "op_name": ["aten.relu", "aten.add.Tensor"],
            "args": [RELU, ADD],
            "count": [5, 0],
            "is_synthetic": [False, True],
        },
        hub.MAPPING_FILE: {"operator name": ["aten.relu"], "used in model": ["net"], "args": [RELU]},
    }
    for name, columns in tables.items():
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / name)

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            folder, _, name = self.path.rpartition("/")
            is_there = folder == f"/datasets/{hub.CORPUS}/resolve/{hub.CORPUS_REVISION}" and name in tables
            body = (tmp_path / name).read_bytes() if is_there else b""
            self.send_response(200 if is_there else 404)
            self.send_header("X-Repo-Commit", hub.CORPUS_REVISION)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    def listed(cache, **more):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / cache), **more}
        env |= {"HF_HUB_CACHE": str(tmp_path / cache), "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return opgauge("cases", f"hf://datasets/{hub.CORPUS}", "--models", "net", "--format", "jsonl", env=env)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        online = listed("cache")
        server.shutdown()
    row = json.loads(online.stdout)
    assert (row["count"], row["models"], "1 synthetic" in online.stderr) == (5, ["net"], True)
    assert listed("cache").stdout == online.stdout
    offline = listed("empty", HF_HUB_OFFLINE="1")
    assert (offline.returncode, "the Hub cannot be reached" in offline.stderr) == (2, True)
