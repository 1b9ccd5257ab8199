"""CSV, JSON Lines, Parquet and DataFrames, as people save them."""

import base64
import json
import pickle

import numpy as np
import pytest

from tests.formats.data import imported, without
from tests.formats.layouts import assert_episodes, cells, joined, random_episodes, refused, saved, taken, wide
from tests.helpers import extra

duckdb, pd, pa = extra("duckdb"), extra("pandas"), extra("pyarrow")

EPISODES = random_episodes(np.random.default_rng(0), (5, 7, 4), obs_size=12)
FLAT = joined(EPISODES)
TEXT = wide(FLAT).astype(dict.fromkeys(wide(FLAT).filter(regex="_"), float)).to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)

SAVED = {
    "semicolons": TEXT.replace(",", ";"),
    "tabs": TEXT.replace(",", "\t"),
    "spaces after commas": TEXT.replace(",", ", "),
    "Windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "a title": "Run 7 of the walker\n\n" + TEXT,
    "comments above": "# walker, seed 3\n# second try\n" + TEXT,
    "a separator's hint": "sep=;\n" + TEXT.replace(",", ";"),
    "a spreadsheet's title": '"Run 7, walker"' + ("," * HEADER.count(",") + "\n") * 2 + TEXT,
    "a title with a comma": "Run 7, walker\n" + TEXT,
    "mixed line ends": TEXT.replace("\n", "\r\n", 5),
    "a line of spaces": HEADER + "\n" + BODY.replace("\n", "\n   \n", 2),
    "a Markdown fence": f"```csv\n{TEXT}```\n",
    "a comment among the rows": HEADER + "\n" + BODY.replace("\n", "\n# reset here\n", 1),
    "capitals": TEXT.upper(),
    "empty rows": TEXT.replace("\n", "\n\n", 4) + "," * HEADER.count(",") + "\n\n",
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in TEXT.splitlines()),
    "a comma at each end": TEXT.replace("\n", ",\n"),
    "brackets": ",".join(n if "_" not in n else "{}[{}]".format(*n.rsplit("_", 1)) for n in HEADER.split(","))
    + "\n"
    + BODY,
}


@pytest.mark.parametrize("way", SAVED)
def test_the_usual_ways_of_saving_give_the_same(tmp_path, way):
    (file := tmp_path / "run [1] a=b.CSV").write_text(SAVED[way], newline="")
    assert_episodes(file, EPISODES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "UTF-8"),
        (TEXT.replace("done", "déjà").encode("latin-1"), "UTF-8"),
        (TEXT.replace(",", ";").replace(".", ",").encode(), "decimal comma"),
        ((TEXT + HEADER + "\n" + BODY).encode(), "row 17 holds the text 'actions_0'"),
        (TEXT.replace("obs_3,", "speed,").encode(), "one missing"),
        (TEXT.replace(",3.5\n", ",\n").encode(), "'rewards' .* empty in row 3"),
        (TEXT[:-40].encode(), "as many cells in each row"),
        (BODY.encode(), "nothing .* is named like"),
        ((HEADER + "\n#N/A" + BODY[BODY.index(",") :]).encode(), "row 1 holds the text '#N/A'"),
        (
            (TEXT + HEADER + ",seed\n" + BODY.replace("\n", ",7\n")).encode(),
            "line 1 .* 28 cells, .* line 18 has 29",
        ),
        ((TEXT + BODY.replace("\n", ",7\n")).encode(), "28 cells, and line 18 has 29"),
        (f"Run 7\n\n{TEXT}the end\n".encode(), "line 3 .* 28 cells, and line 20 has 1, .* 'the end'"),
        (TEXT.replace(",3.5\n", ',"NA"\n').encode(), "rewards .* row 3 holds the text 'NA'"),
        (b'obs,action\n"[1, 2]",1\n"[1, x]",1\n', "row 2 holds the text"),
        (b"obs,action\n1,2\nobs,action,reward\n1,2,3\n4,5,6\n", "line 1 .* 2 cells, and line 3 has 3"),
        (TEXT.replace("done", "rewards").encode(), "2 columns named 'rewards'"),
        (b"obs,action,reward\n1,2,(5)\n2,2,(6)\n", r"row 1 holds the text '\(5\)'"),
    ],
    ids=range(17),
)
def test_or_a_message_that_names_the_cause(tmp_path, content, message):
    (file := tmp_path / "a.csv").write_bytes(content)
    refused(file, message)


def noted(tmp_path, notes):
    rows = (f"{row},1,0.5,{notes.get(row, 'plain')}\n" for row in range(100))
    (file := tmp_path / "a.csv").write_text("obs,action,reward,note\n" + "".join(rows))
    return file


@pytest.mark.parametrize(
    "notes",
    [
        {10: "'tis", 67: "the players'"},
        {10: '5" nail', 67: '6" nail', 80: '"one, two"'},
        {10: '"two\nlines, and a comma"'},
    ],
)
def test_quotes_in_text_swallow_no_rows(tmp_path, notes):
    assert imported(noted(tmp_path, notes), "flat")[1]["obs"].tolist() == list(range(100))


def test_a_quote_that_would_swallow_rows_is_named(tmp_path):
    refused(
        noted(tmp_path, {10: '"tis', 67: 'the players"', 80: '"one, two"'}), "line 12 .* begins with a quote"
    )


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("folder", ["reward=0.5", "it's [1]*"])
def test_the_name_of_the_temporary_directory_means_nothing(tmp_path, monkeypatch, name, folder):
    (tmp_path / folder).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / folder))
    table = pd.DataFrame({"obs": ["[1, 2]", "[3, 4]"], "action": [0, 1], "reward": [7.0, 8.0]})
    assert imported(as_text(table, tmp_path / name), "flat")[1]["rewards"].tolist() == [7, 8]


def as_text(table, file):
    table.to_csv(file, index=False) if file.suffix == ".csv" else table.to_json(
        file, orient="records", lines=True
    )
    return file


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_whole_numbers_keep_all_their_bits(tmp_path, name):
    seeds = [5, 2**63 + 1, 2**64 - 1]
    rows = [
        {"obs": 1e30, "action": 0, "seed": seed, "pair": [seed, 1], "info": {"seed": seed}}
        | {"wide": seed << 30, "signed": seed - 6, "wide_pair": [seed << 30, 1], "signed_pair": [seed, -1]}
        for seed in seeds
    ]
    if name == "a.csv":
        pd.DataFrame(rows, dtype=object).to_csv(tmp_path / name, index=False)
    else:
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        if duckdb.__version__.startswith("1.3."):  # It takes every whole number of JSON for a signed one.
            refused(tmp_path / name, "Failed to cast value to numerical: \\d{19}")
            return
    _, stored = imported(tmp_path / name, "flat")
    assert stored["seed"].tolist() == stored["pair"][:, 0].tolist() == seeds
    assert name == "a.csv" or stored["info"]["seed"].tolist() == seeds
    assert stored["obs"].tolist() == [1e30] * 3
    assert stored["wide"].tolist() == [str(seed << 30) for seed in seeds]  # No number would hold them.
    assert stored["signed"].tolist() == [str(seed - 6) for seed in seeds]


def test_a_late_fraction_is_not_rounded(tmp_path):
    (file := tmp_path / "a.csv").write_text("obs,action,reward\n" + "1,2,3\n" * 50_000 + "1.5,2,3\n")
    assert imported(file, "flat")[1]["obs"][-1] == 1.5


@pytest.mark.parametrize(
    "printed", [str, lambda row: str(tuple(row.tolist())), lambda row: json.dumps(row.tolist())]
)
def test_lists_in_cells(tmp_path, printed):
    grid = np.arange(64).reshape(16, 2, 2)
    table = cells(FLAT).assign(**{'a"; DROP': [printed(row) for row in grid]})
    table.assign(actions=[printed(row) for row in FLAT["actions"]]).to_csv(file := tmp_path / "a.csv")
    assert_episodes(file, EPISODES)
    np.testing.assert_array_equal(imported(file, "flat")[1]['a"; DROP'], grid, strict=True)
    table.assign(obs=str(np.zeros(2000))).to_csv(file)
    refused(file, r"row 1 holds the text '\[0. 0. 0. \.\.\.")


@pytest.mark.parametrize("layout", [cells, wide])
def test_nulls(tmp_path, layout):
    def emptied(prefix, rows, arrays=FLAT):
        table = layout(arrays)
        table.loc[rows, [name for name in table if name.startswith(prefix)]] = None
        table.to_parquet(file := tmp_path / "a.parquet")
        return file

    refused(emptied("actions", [0]), r"'actions(_0)?' .* empty in row 1")
    refused(emptied("next_obs", [4, 6]), "'next_obs' .* empty in row 7")
    done = assert_episodes(emptied("next_obs", [4, 11, 15]), EPISODES, lacks=["next_obs"])
    assert "3 terminal steps have no next_obs" in done.notes[-1]
    limited = without(FLAT, "done") | {"timeouts": FLAT["done"]}
    done = assert_episodes(emptied("next_obs", [4, 11, 15], limited), [taken(e, slice(-1)) for e in EPISODES])
    assert "dropped, with rewards of 34.5" in done.notes[-1]


@pytest.mark.parametrize("lengths", [(5, 7, 4), (6, 6, 6)])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv", "a.pkl"])
def test_an_episode_a_row(tmp_path, name, lengths):
    episodes = random_episodes(np.random.default_rng(0), lengths)
    table = pd.DataFrame([{key: array.tolist() for key, array in episode.items()} for episode in episodes])
    save = {"jsonl": lambda file: table.to_json(file, orient="records", lines=True), "pkl": table.to_pickle}
    (save.get(suffix := name[2:]) or getattr(table, f"to_{suffix}"))(file := tmp_path / name)
    assert_episodes(file, episodes)


@pytest.mark.parametrize("is_packed", [False, True])
def test_rllib(tmp_path, is_packed):
    def packed(array):
        return base64.b64encode(pa.compress(pickle.dumps(array), "lz4", asbytes=True)).decode()

    arrays = FLAT | {"eps_id": np.repeat([907, 12, 33], [5, 7, 4])}
    arrays["new_obs"] = arrays.pop("next_obs")
    with open(file := tmp_path / "output-2024_worker-0_0.json", "w") as opened:
        for rows in (slice(4), slice(4, 8), slice(8, 14)):
            batch = {
                k: packed(v) if is_packed and "obs" in k else v.tolist()
                for k, v in taken(arrays, rows).items()
            }
            print(
                json.dumps({"type": "SampleBatch", "infos": [{}] * len(batch["done"])} | batch), file=opened
            )
    assert_episodes(file, EPISODES[:2], [taken(EPISODES[2], slice(2))])


def test_a_log_beside_the_arrays_is_passed_over(tmp_path):
    (saved(tmp_path, FLAT).parent / "progress.csv").write_text("reward,action\n1,2\n")
    assert "passed over progress.csv" in assert_episodes(tmp_path / "0", EPISODES).notes


def test_nesting_has_a_limit(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"reward": 1, "obs": ' + "[" * 100_000 + "]" * 100_000 + "}\n")
    refused(file, "nested over 200 deep")
    file.write_text((json.dumps({"obs": 1, "action": 2, "log": '\\"\x1b[0m\\'}) + "\n") * 300)
    assert imported(file, "flat")[0].steps == 300


def test_scalars_as_numpy_2_prints_them(tmp_path):
    (file := tmp_path / "a.csv").write_text('obs,action\n"[np.int32(3), np.int32(-2)]",np.float64(0.5)\n')
    stored = imported(file, "flat")[1]
    assert (stored["obs"].tolist(), stored["actions"].tolist()) == ([[3, -2]], [0.5])


def test_a_last_row_with_only_an_observation(tmp_path):
    tables = [wide(without(e, "next_obs", "done")).reindex(range(len(e["done"]) + 1)) for e in EPISODES]
    for number, (table, episode) in enumerate(zip(tables, EPISODES, strict=True)):
        table.loc[len(table) - 1, [f"obs_{i}" for i in range(12)]] = episode["next_obs"][-1]
        table["episode_id"] = number
    pd.concat(tables).to_csv(file := tmp_path / "a.csv", index=False)
    assert "3 rows give only" in assert_episodes(file, EPISODES).notes[-1]
