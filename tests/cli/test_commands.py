import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nonlin as nl
from nonlin.bench.compare import normal_case
from nonlin.bench.peers import nonlin_call, torch_call
from nonlin.cli import check, plot
from nonlin.cli.app import main
from nonlin.cli.lookup import find, illustrative, runnable

FORMULAS = '''
import numpy as np
import nonlin as nl

def naive(x):
    return np.log(1 + np.exp(x))

@nl.activation
def stable(x, beta=1.0):
    """Markup [/bold] and $maths^$: stays text."""
    return np.logaddexp(beta * x, 0)

def branching(x):
    return x if x > 0 else 0

def logit(x):
    return np.log(x / (1 - x))

def off_centre(x):
    return np.exp(x - 5.25) - 1 - (x - 5.25)

with_bias = lambda x, bias: nl.relu(x + bias)
pair = lambda x: (np.tanh(x), naive(x))
gate = lambda x, on: np.where(on & (x > 0), x, 0)
backwards = lambda labels, z: nl.cross_entropy(z, labels, reduction="none")

def scores(z, labels):
    return -nl.cross_entropy(z, labels, reduction="none"), z.argmax(-1), nl.softmax(z), z.max(-1, keepdims=True)
'''


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder that holds `formulas.py`, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("formulas.py").write_text(FORMULAS)

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.err
        if "--json" in line:
            return json.loads(printed.out, parse_constant=pytest.fail)
        return printed.err if status == 2 else printed.out

    return run


def test_list(run):
    assert [entry["name"] for entry in run("list --json")] == nl.names()
    assert all(entry["formula"] for entry in run("list --json"))
    assert [line.split()[0] for line in run("list").strip().splitlines()[2:]] == nl.names()


def test_show(run):
    text = run("show GELU")
    assert all(part in text for part in ("x * Phi(x)", "6 ULP", "in jax it is gelu_tanh", "-5.919526e-09"))
    facts = run("show leaky_relu --source keras --json")
    assert facts["parameters"] == {"slope": 0.2}
    assert (facts["samples"]["x"][0], facts["samples"]["derivative"][0]) == (-6, 0.2)
    assert "gelu_new" in run("show gelu_tanh --json")["other_names"]
    assert "Markup [/bold] and $maths^$" in run("show formulas.py:stable")


@pytest.mark.parametrize(
    "name",
    [
        *("prelu", "clamped_swiglu", "logsumexp", "entropy", "kl_divergence", "js_divergence(beta=0.1)"),
        *("cross_entropy", "binary_cross_entropy", "formulas:naive", "formulas.py:with_bias", "formulas.py:gate"),
    ],
)
def test_every_kind_of_activation_goes_through_every_command(run, name):
    assert np.isfinite(run(f"show {name} --json")["samples"]["value"]).all()
    assert "worst ULP" in run(f"check {name}")
    assert "nonlin" in run(f"bench {name} --size 100 --peer numpy")
    run(f"plot {name} --order 2 -o picture.svg")
    assert "<svg" in Path("picture.svg").read_text()


def test_each_result_of_a_tuple_goes_through_every_command(run):
    samples = run("show formulas.py:scores --json")["samples"]
    assert [name for name in samples if "gradient" not in name] == [
        "z",
        "labels",
        "value[0]",
        "value[1]",
        "value[2]",
        "value[3]",
    ]
    assert (samples["value[1]"][0], samples["value[3]"][0]) == (8, 6)
    assert run("show formulas.py:pair --json")["samples"]["derivative[1]"][4] == 0.5
    checked = [result["quantity"] for result in run("check formulas.py:scores --json")["results"]]
    assert checked == ["value[0]", "value[2]", "value[3]"]
    assert {loss["quantity"] for loss in run("check formulas.py:pair --json")["losses"]} == {
        "value[1]",
        "derivative[1]",
    }
    for name in ("scores", "pair"):
        assert run(f"bench formulas.py:{name} --size 100 --backward --peer numpy --json")[0]["seconds"] > 0
    titles = [axes.get_title() for axes in plot.draw([find("formulas.py:pair"), find("formulas.py:scores")]).axes]
    assert list(filter(None, titles)) == ["pair[0]", "pair[1]", "scores[0]", "scores[2]", "scores[3]"]


def test_a_function_that_gives_an_index(run):
    assert run("show sample --json")["samples"]["value"][0] == 8
    assert run("bench sample(top_k=3) --size 100 --peer numpy --json")[0]["ulps"] is None


@pytest.mark.parametrize("name", ["entropy", "kl_divergence", "js_divergence", "cross_entropy", "binary_cross_entropy"])
def test_bench_times_the_same_objective_in_pytorch(name):
    case = normal_case(runnable(nl.get(name)), "float64", (3, 7), backward=True)
    (y, gradients), (their_y, their_gradients) = nonlin_call(case)(), torch_call(case)()
    np.testing.assert_allclose(y, their_y.detach())
    np.testing.assert_allclose(gradients if isinstance(gradients, tuple) else [gradients], their_gradients)


def test_show_knows_every_name_in_the_manual(run):
    root = Path(__file__).parents[2]
    manual = " ".join(page.read_text(encoding="utf-8") for page in (root / "README.md", *root.glob("docs/**/*.md")))
    for name in {*re.findall(r"\bnl\.(\w+(?:\.\w+)*)", manual), *nl.__all__}:
        assert name in run(f"show {name}") == run(f"show nl.{name}").removeprefix("nl.")
    assert run("show normal_cdf --json")["samples"]["value"][4] == 0.5
    assert "gated_mlp(x, w_gate, w_up, w_down" in run("show gated_mlp")
    assert run("show leaky_relu.bind(slope=0.3) --json")["parameters"] == {"slope": 0.3}


def test_plot(run):
    run("plot gelu swish(beta=2) softmax --range -2 2 -o picture.png")
    with Image.open("picture.png") as picture:
        assert picture.format == "PNG"
    (curves,) = plot.draw([nl.gelu], (-2, 2), 2).axes
    x = curves.lines[0].get_xdata()
    wanted = [nl.gelu(x), nl.gelu.derivative(x), nl.gelu.derivative(x, order=2)]
    np.testing.assert_array_equal([line.get_ydata() for line in curves.lines], wanted)


def test_a_plot_shows_what_a_function_does_to_a_row(run):
    run("plot hardmax truncated_softmax sample -o picture.png")
    run("plot hardmax entropy gelu --jacobian -o picture.png")
    functions = [illustrative(f) for f in (nl.truncated_softmax, nl.logsumexp, nl.sample)]
    bars, curve, choices = plot.draw(functions).axes
    logits = np.array([float(tick.get_text()) for tick in bars.get_xticklabels()])
    assert sorted(logits) == list(logits)
    np.testing.assert_allclose([bar.get_height() for bar in bars.patches], nl.truncated_softmax(logits, top_k=3))
    first, total = curve.lines[0].get_data()
    np.testing.assert_allclose(total, np.log(np.exp(first) + np.exp(logits[1:]).sum()))
    np.testing.assert_allclose(curve.lines[1].get_ydata(), np.exp(first - total))
    np.testing.assert_allclose([bar.get_width() for bar in choices.patches], nl.softmax(logits), atol=0.003)
    heat_map, _ = plot.draw([nl.softmax], jacobian=True).axes
    np.testing.assert_array_equal(heat_map.images[0].get_array(), nl.softmax.jacobian(logits))


def test_show_gives_the_value_of_a_row_once(run):
    samples = run("show cross_entropy --json")["samples"]
    probabilities = np.exp(samples["logits"]) / np.exp(samples["logits"]).sum()
    assert samples["labels"] == [0]
    np.testing.assert_allclose(samples["value"], [-np.log(probabilities[0])])
    np.testing.assert_allclose(samples["gradient"], probabilities - np.eye(9)[0])
    assert run("show cross_entropy").count(f"{samples['value'][0]:.7g}") == 1


def test_a_plot_reaches_the_last_bend_and_draws_no_line_across_a_jump():
    capped, jumping = plot.draw([nl.relu6, nl.step]).axes
    assert capped.get_xlim()[1] > 6
    assert np.isnan(jumping.lines[0].get_ydata()).sum() == 1


def test_overlaid_functions_share_their_axes(run):
    run("plot relu gelu swiglu --overlay --order 2 -o picture.png")
    figure = plot.draw([nl.relu6, nl.swish.bind(beta=4)], overlay=True)
    values, slopes = figure.axes
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["relu6", "swish(beta=4)"]
    assert values.get_xlim() == slopes.get_xlim() == (-8, 8)
    x, y = slopes.lines[1].get_data()
    np.testing.assert_array_equal(y, nl.swish.derivative(x, beta=4))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: 1 / x,
        lambda x: 1 / (x - (4 / 999 + 1e-6)) ** 2,  # right beside a point of the curve
        lambda x: np.sin(x) / np.cos(x),
        lambda x: np.log(x / (1 - x)),
        lambda x: np.sqrt(x),
    ],
)
def test_a_pole_does_not_set_the_scale(formula):
    (axes,) = plot.draw([nl.activation(formula)], order=2).axes
    (low, high), y = axes.get_ylim(), axes.lines[0].get_ydata()
    assert high - low < 30
    assert np.mean((low <= y) & (y <= high)) > 0.8
    assert not ((np.minimum(y[1:], y[:-1]) < low) & (np.maximum(y[1:], y[:-1]) > high)).any()


def test_a_plot_keeps_a_narrow_peak_and_leaves_out_what_is_nan():
    formulas = [lambda x: np.exp(-400 * x * x), lambda x: np.log(x - 10), lambda x: np.sqrt(-1 - x * x)]
    peak, shifted, nowhere = plot.draw(list(map(nl.activation, formulas)), order=0).axes
    assert peak.get_ylim()[1] > 0.99
    assert shifted.get_xlim() == pytest.approx((10, 12))
    assert nowhere.texts[0].get_text() == "no finite value"


@pytest.mark.parametrize("overlay", [False, True])
def test_the_legend_is_whole_and_covers_no_panel(overlay):
    functions = [nl.selu.bind(alpha=1.2345678, scale=k + 0.1234567) for k in range(5)]
    figure = plot.draw(functions, order=0, overlay=overlay)
    figure.draw_without_rendering()
    legend = figure.legends[0].get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert not any(legend.overlaps(axes.get_tightbbox()) or axes.get_legend() for axes in figure.axes)


@pytest.mark.parametrize(("to", "suffix"), [("c", "h"), ("zig", "zig"), ("wgsl", "wgsl")])
def test_export(run, to, suffix):
    run(f"export gelu elu(alpha=2) -o made.{suffix}")
    wanted = nl.export([nl.gelu, nl.elu.bind(alpha=2)], to)
    assert Path(f"made.{suffix}").read_text() == run(f"export gelu elu(alpha=2) --to {to}") == wanted
    assert "bias" in run(f"export formulas.py:with_bias --to {to}").lower()


def test_export_under_another_name(run):
    assert "'other=swish(beta=2)'" in run("export swish swish(beta=2) --to c", 2)
    wanted = nl.export({"swish": nl.swish, "steep": nl.swish.bind(beta=2)}, "c")
    assert run("export swish steep=swish(beta=2) --to c") == wanted


def test_export_with_arguments(run):
    spans = {"weight": "column", "eps": "scalar", "beta": "row"}
    wanted = nl.export([nl.rms_norm, nl.swiglu.packed], "c", arguments=spans)
    assert run("export rms_norm swiglu.packed --to c -a weight=column,eps=scalar --argument beta=row") == wanted
    assert "NAME=SPAN" in run("export rms_norm --to c -a weight", 2)
    assert "both row and column" in run("export rms_norm --to c -a weight=row -a weight=column", 2)


def test_export_a_table(run):
    codes = nl.Quantization(input_scale=1 / 16, input_zero_point=3, output_scale=0.004, output_zero_point=-128)
    flags = "--input-scale 1/16 --input-zero-point 3 --output-scale 4e-3 --output-zero-point -128"
    wanted = nl.export("sigmoid", "c", dtype="int8", quantization=codes)
    assert run(f"export sigmoid --to c --dtype int8 {flags}") == wanted


@pytest.mark.parametrize(
    "line",
    [
        "export formulas.py:naive --to c -o formulas.py",
        "export formulas.py:naive -o formulas.py",
        "export gelu other=./formulas.py:stable(beta=2) --to zig -o sub/../formulas.py",
        "export formulas:naive -o soft.h",
        "export formulas.py:naive -o hard.h",
        "export linked.py:f -o disguised.h",
        "export importer.py:f -o disguised.h",
        "export gelu --to c -o formulas.py",
        "plot formulas.py:naive -o soft.png",
    ],
)
def test_no_output_overwrites_a_formula(run, line):
    for name in ("formulas", "linked"):
        sys.modules.pop(name, None)
    Path("sub").mkdir()
    Path("disguised.h").write_text("f = lambda x: x")
    Path("importer.py").write_text("from linked import f")
    for link, target in {"soft.h": "formulas.py", "soft.png": "formulas.py", "linked.py": "disguised.h"}.items():
        Path(link).symlink_to(target)
    Path("hard.h").hardlink_to("formulas.py")
    assert "holds Python code" in run(line, 2)
    assert (Path("formulas.py").read_text(), Path("disguised.h").read_text()) == (FORMULAS, "f = lambda x: x")


def test_a_failed_export_leaves_the_old_file(run, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    Path("old.h").write_text("old")
    run("export gelu gleu -o old.h", 2)
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "cannot write old.h: No space left" in run("export gelu -o old.h", 2)
    assert Path("old.h").read_text() == "old"
    assert sorted(os.listdir()) == ["formulas.py", "old.h"]


def test_export_keeps_a_link_and_the_files_mode(run):
    Path("real.h").touch(0o600)
    Path("link.h").symlink_to("real.h")
    run("export relu -o link.h")
    assert "nl_relu" in Path("real.h").read_text()
    assert Path("real.h").stat().st_mode & 0o777 == 0o600


def test_check_reports_a_worst_input_that_is_real(run):
    value, derivative = run("check gelu --json")["results"]
    (x,) = value["at"]
    assert (value["got"], value["want"]) == (nl.gelu(np.float32(x)), nl.gelu(x))
    assert value["ulps"] == pytest.approx(
        abs(value["got"] - value["want"]) / abs(np.spacing(np.float32(value["want"])))
    )
    assert (value["bound"], derivative["bound"], value["passes"], derivative["passes"]) == (6, 8, True, True)
    assert run("check mish --dtype bfloat16 --json")["exhaustive"]


@pytest.mark.parametrize("name", ["entropy", "binary_cross_entropy"])
def test_a_float32_result_of_half_types_is_held_to_float32s_bound(run, name):
    (result,) = run(f"check {name} --dtype bfloat16 --json")["results"]
    assert result["passes"] and result["bound"] >= 8
    assert "1 ULP in float16" not in run(f"show {name}")


def test_check_fails_when_a_bound_does(run, monkeypatch):
    monkeypatch.setattr(nl.gelu.definition, "ulp", 0.25)
    assert "FAILS" in run("check gelu", 1)


def test_check_shows_where_a_formula_loses_digits(run):
    losses = [loss for loss in run("check formulas.py:naive --json")["losses"] if loss["quantity"] == "value"]
    lossy = [any(loss["from"] <= x <= loss["to"] for loss in losses) for x in (-20, -1, 0, 10, 100)]
    assert lossy == [True, False, False, False, True]
    assert (losses[0]["digits_lost"], losses[-1]["got"]) == (7, "inf")
    assert "Where float32 loses digits" in run("check formulas.py:naive")
    assert "No sampled range" in run("check formulas.py:stable")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "formula",
    [
        "np.exp(x) / np.exp(x).sum(-1, keepdims=True)",
        "np.log(np.exp(x).sum(-1))",
        "np.exp(x) / (1 + np.exp(x))",
        "np.log1p(np.exp(x))",
    ],
)
def test_check_reports_an_overflow(run, formula, dtype):
    Path("mine.py").write_text(f"import numpy as np\nf = lambda x: {formula}")
    text = run(f"check mine.py:f --dtype {dtype}")
    assert "Overflow: at" in text
    assert "No sampled range" not in text and "lose no digit" not in text


def test_check_reaches_rows_whose_squares_overflow(run):
    Path("mine.py").write_text("import numpy as np\nf = lambda x: np.sqrt((x * x).mean(-1))")
    smallest, largest = run("check mine.py:f --json")["losses"]
    assert (smallest["got"], smallest["overflows"], smallest["digits_lost"]) == (0, False, 7)
    assert (largest["got"], largest["overflows"], largest["digits_lost"]) == ("inf", True, 7)


def test_check_gives_no_all_clear_where_it_has_no_reference(run):
    Path("mine.py").write_text("import numpy as np\nroot = lambda x: np.sqrt(x)\nnever = lambda x: np.sqrt(-1 - x * x)")
    assert run("check mine.py:root --json")["unmeasured"] == pytest.approx(0.5, abs=0.02)
    text = run("check mine.py:never")
    assert "At 100% of the inputs float64 gives NaN" in text
    assert "No sampled range" not in text and "lose no digit" not in text


@pytest.mark.parametrize(("name", "place"), [("logit", 0.5), ("off_centre", 5.25)])
def test_check_finds_a_narrow_place_where_terms_cancel(run, name, place):
    losses = run(f"check formulas.py:{name} --json")["losses"]
    (loss,) = [loss for loss in losses if loss["quantity"] == "value" and loss["from"] <= place <= loss["to"]]
    assert loss["digits_lost"] >= 6
    assert loss["at"] == pytest.approx([place], abs=1e-3)
    assert name != "logit" or losses == [loss]  # outside its domain there is nothing to lose


def test_exhaustive_finds_what_samples_miss(run, monkeypatch):
    # All 2³² inputs take too long for a test, so this sweeps every 4,096th. Only float32 is wrong, at one of those.
    monkeypatch.setattr(check, "sweep", partial(check.sweep, every=4096))
    Path("needle.py").write_text("import numpy as np\nf = lambda x: np.where(x == 3.5, (x + 1e9) - 1e9, x)")
    assert run("check needle.py:f --json")["results"][0]["ulps"] == 0
    report = run("check needle.py:f --exhaustive --json")
    assert report["results"][0]["at"] == report["losses"][0]["at"] == [3.5]


def test_bench(run):
    records = run("bench sigmoid --size 2000 --peer numpy --peer scipy --json")
    assert [record["library"] for record in records] == ["nonlin", "numpy", "scipy"]
    assert all(record["ratio"] == record["seconds"] / records[0]["seconds"] > 0 for record in records)
    assert 0 < records[0]["ulps"] <= 4
    assert "forward and backward" in run("bench silu --size 10 --peer numpy --backward --dtype float64")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("show sigmod", "Did you mean 'sigmoid'"),
        ("shwo gelu", "Did you mean 'show'"),
        ("show swish(betta=2)", "Did you mean 'beta'"),
        ("show swish(2)", "given by name"),
        ("show celu(alpha=0)", "alpha != 0"),
        ("show gelu --source flax", "'keras'"),
        ("show formulas.py:nave", "Did you mean 'naive'"),
        ("show absent.py:f", "no file absent.py"),
        ("show absent:f", "No module named 'absent'"),
        ("show formulas:branching", "np.where"),
        ("plot gelu -o picture.doc", ".png"),
        ("plot gelu --range 1 1 -o picture.png", "range"),
        ("plot gelu -o absent/picture.png", "cannot write"),
        ("plot gelu softmax --overlay -o picture.png", "no curve to overlay"),
        ("export gelu", "--to c"),
        ("export gelu --to c --dtype int8", "--input-scale and --output-scale"),
        ("export gelu --to c --input-scale 1 --output-scale 1", "--dtype int8"),
        ("export gelu --to c --dtype int8 --input-scale 1/0", "not a number"),
        ("export gelu --to c --dtype int8 --input-scale 0 --output-scale 1", "positive"),
        ("export gelu --to wgls", "Did you mean 'wgsl'"),
        ("export gelu --to c -o .", "directory"),
        ("check softmax --exhaustive", "one input"),
        ("check sample", "gives an index"),
        ("plot sample --jacobian -o picture.png", "gives an index"),
        ("bench sample --backward", "gives an index"),
        ("check formulas.py:backwards", "must be its data"),
        ("bench gelu --peer troch", "Did you mean 'torch'"),
    ],
)
def test_mistakes_get_a_message(run, line, message):
    assert message in run(line, 2)
    assert os.listdir() == ["formulas.py"]


@pytest.mark.parametrize(
    ("package", "line", "extra"),
    [("matplotlib", "plot gelu -o picture.png", "plot"), ("ml_dtypes", "check gelu --dtype bfloat16", "bfloat16")],
)
def test_a_missing_package_names_its_extra(package, line, extra, tmp_path):
    script = f"import sys; sys.modules[{package!r}] = None; from nonlin.cli.app import main; main()"
    result = subprocess.run([sys.executable, "-c", script, *line.split()], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr.strip()) == (
        2,
        f"error: this needs {package}: pip install 'nonlin[{extra}]'",
    )


@pytest.mark.linux
def test_python_dash_m_shows_progress_on_a_terminal_and_keeps_it_out_of_the_json():
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "nonlin", "check", "tanh", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as job:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # the end of a terminal's output is an error on Linux
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert json.load(job.stdout)["name"] == "tanh"
    os.close(screen)
    assert b"100%" in shown
