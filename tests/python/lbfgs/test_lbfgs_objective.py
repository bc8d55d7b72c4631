"""Objectives that are compiled at run time."""

import re
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import hotloop
from hotloop import lbfgs, to_device, to_host
from hotloop._compile.host import HostCompiler
from hotloop._compile.nvrtc import Nvrtc
from hotloop.lbfgs import _objective

BOWL = lbfgs.Objective("""
T objective(const T* x, T* g, Problem problem, Lanes lanes) {
  T f = 0;
  for (const int i : lanes.share(problem.size)) {
    g[i] = (1 + i % 3) * (x[i] - problem.data[i]);
    f += g[i] * (x[i] - problem.data[i]) / 2;
  }
  return lanes.sum(f);
}
""")


def test_each_problem_gets_its_own_data(kind, random):
    goals = random.normal(size=(50, 3))
    result = lbfgs.minimize(BOWL, kind(np.zeros((50, 3))), data=kind(goals))
    assert kind.owns(result.x)
    assert to_host(result.ok).all()
    np.testing.assert_allclose(to_host(result.x), goals, atol=1e-5)


@pytest.mark.parametrize("history", [3, 10, 20, 128])
def test_a_batch_that_fills_a_gpu_has_the_bits_of_a_small_one(gpu, random, history):
    goals = random.normal(size=(200_000, 7)).astype("f4")

    def solve(rows):
        x0, data = (to_device(each, "cuda") for each in (np.ones_like(rows), rows))
        return to_host(lbfgs.minimize(BOWL, x0, data=data, bounds=(0, 2), history=history).x)

    whole = solve(goals)
    np.testing.assert_allclose(whole, goals.clip(0, 2), atol=2e-3)
    np.testing.assert_array_equal(whole[::1000], solve(goals[::1000].copy()))


def test_one_row_of_data_serves_all():
    assert lbfgs.minimize(BOWL, np.zeros((2, 3)), data=[1, 2, 3]).x == pytest.approx(
        np.tile([1, 2, 3], (2, 1)), abs=1e-5
    )
    assert lbfgs.minimize(BOWL, np.zeros(3), data=np.arange(6.0)[::2]).x == pytest.approx(
        [0, 2, 4], abs=1e-5
    )


@pytest.mark.parametrize("n", [28, 170])
def test_takes_the_steps_that_a_callback_does(device, random, n):
    # A dot product that missed a few variables would still converge, but by other steps.
    goals, curvatures = random.normal(size=(2, n)), 1.0 + np.arange(n) % 3
    x0, options = np.zeros_like(goals), {"max_iter": 3, "verify": False}

    def bowl(x):
        return (curvatures * (x - goals) ** 2).sum(1) / 2, curvatures * (x - goals)

    found = lbfgs.minimize(BOWL, to_device(x0, device), data=to_device(goals, device), **options)
    np.testing.assert_allclose(to_host(found.x), lbfgs.minimize(bowl, x0, **options).x, atol=1e-11)


@pytest.mark.parametrize("n", [1, 1025])
def test_any_size_with_every_option(device, random, n):
    goals, sizes = random.normal(size=(3, n)).astype("f4"), [n, n // 2, 1]
    result = lbfgs.minimize(
        BOWL,
        to_device(np.full((3, n), 7, "f4"), device),
        data=to_device(goals, device),
        bounds=(0, 5),
        scale=2,
        sizes=sizes,
        history=15,
    )
    assert to_host(result.ok).all()
    expected = np.where(np.arange(n) < np.c_[sizes], goals.clip(0), 7)
    np.testing.assert_allclose(to_host(result.x), expected, atol=2e-3)


# Each is a function of a and b, in C++ and in Python.
FORMULAS = {
    "a * b - a / b + 3 / a - (2 - b) * 0.5 + b / 4": lambda a, b: (
        a * b - a / b + 3 / a - (2 - b) * 0.5 + b / 4
    ),
    "sqrt(a) * cbrt(b) + abs(a - 1)": lambda a, b: np.sqrt(a) * np.cbrt(b) + abs(a - 1),
    "exp(a) * expm1(b) + log(a) * log1p(b)": lambda a, b: (
        np.exp(a) * np.expm1(b) + np.log(a) * np.log1p(b)
    ),
    "pow(a, 3) + pow(2, b) + pow(a, b)": lambda a, b: a**3 + 2**b + a**b,
    "sin(a) * cos(b) + tan(a * b)": lambda a, b: np.sin(a) * np.cos(b) + np.tan(a * b),
    "asin(a) * acos(b) + atan(a * b)": lambda a, b: np.asin(a) * np.acos(b) + np.atan(a * b),
    "atan2(a, b) * hypot(a, b)": lambda a, b: np.atan2(a, b) * np.hypot(a, b),
    "sinh(a) * cosh(b) + tanh(a * b)": lambda a, b: np.sinh(a) * np.cosh(b) + np.tanh(a * b),
    "asinh(a) * acosh(1 + b) + atanh(a * b)": lambda a, b: (
        np.asinh(a) * np.acosh(1 + b) + np.atanh(a * b)
    ),
    "log2(a) * log10(b) + erfc(a) * floor(b + 2)": lambda a, b: (
        np.log2(a) * np.log10(b) + 2 * scipy.special.erfc(a)
    ),
    "max(a, 0) * min(b, 1.0) + b / (1 + exp(1e4 * a)) + 1 / exp(1e4 * b)": lambda a, b: a * b,
    "erf(a * b) + sqrt(0 * a)": lambda a, b: scipy.special.erf(a * b),
    "fmin(a, b) * fmax(b, 0.1) + (a < b && b >= 0 ? -a : b)": lambda a, b: a * b - a,
}


def test_dual_numbers_differentiate_every_function(device):
    cases = "".join(f"if (problem.index == {i}) return {f};\n" for i, f in enumerate(FORMULAS))
    objective = lbfgs.Objective(f"""
        template <class Number> Number objective(const Number* x, Problem problem) {{
          const Number a = x[0], b = x[1];
          {cases} return 0;
        }}""")
    x0, step = np.tile([0.3, 0.7], (len(FORMULAS), 1)), 1e-4
    result = lbfgs.minimize(
        objective, to_device(x0, device), line_search="none", step=step, max_iter=1
    )
    gradients = (x0 - to_host(result.x)) / step
    for gradient, f in zip(gradients, FORMULAS.values(), strict=True):
        expected = [f(0.3 + a, 0.7 + b) - f(0.3 - a, 0.7 - b) for a, b in 1e-6 * np.eye(2)]
        np.testing.assert_allclose(gradient, np.array(expected) / 2e-6, rtol=1e-6)


@pytest.fixture(params=["host", "nvrtc"])
def compile_for(request):
    """Compiles a source, which for a GPU needs NVRTC but no GPU."""
    try:
        on_host = request.param == "host"
        compiler = HostCompiler() if on_host else Nvrtc(80)
    except lbfgs.CompileError as error:
        pytest.skip(str(error))

    def run(source, n=2):
        program = _objective.program(
            source, "float32", n, (True,) * 4, "wolfe", None if on_host else True
        )
        return compiler.compile(program)

    return run


def test_everyday_cpp_suits_both_compilers(compile_for):
    source = """
        #include <algorithm>
        #include <cmath>
        __device__ T twice(T a) { return 2 * a; }
        T objective(const T* x, T* g, Problem) {
          for (const int64_t i : {0, 1}) g[i] = min(x[i], 1) + max(x[i], 0.0) + std::max(*x, *g);
          return pow(x[0], 0.5) + pow(x[0], 2) + pow(2, 3) + fmax(x[0], 0.0) + atan2(x[1], 1.0) +
                 sqrt(2) * log(n) + std::exp(x[0]) + std::abs(twice(M_PI)) + fmin(INFINITY, NAN);
        }"""
    assert compile_for(source).startswith(b"\x7fELF")


def test_it_compiles_for_both_devices(compile_for):
    assert compile_for(BOWL.source.replace("\n", "\r\n"), 40).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("source", "n", "words"),
    [
        ("T objective(const T* x, T* g, Problem) {\n\n  return y;\n}", 2, r"objective[:(]3\b"),
        ("T objective(const T* x, T* g, Problem) { g[0] = 1; }", 2, "return"),
        ("T objective(T x) { return x; }", 2, r"must take \(const T\* x"),
        ("template <class S> S objective(const S* x, Problem) { return x[0]; }", 33, "past 32"),
        (
            "template <class S> T objective(const S* x, Problem) { return x[0].value; }",
            2,
            "return a Number",
        ),
    ],
)
def test_an_error_points_into_the_source(compile_for, source, n, words):
    with pytest.raises(lbfgs.CompileError) as caught:
        compile_for(source, n)
    assert re.search(words, str(caught.value))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(lbfgs.CompileError, match=r"^lbfgs.Objective: .*no-such-compiler was not"):
        lbfgs.minimize(lbfgs.Objective("// Never seen before."), np.zeros(2))


@pytest.mark.parametrize(
    ("x0", "data", "error", "words"),
    [
        (np.zeros((2, 2049)), [1], ValueError, "from 1 to 2048 variables"),
        (np.zeros((2, 3)), None, ValueError, "no data was given"),
        (np.zeros((2, 3)), np.zeros((3, 3)), ValueError, r"data must have shape \[2, 3\]"),
        (np.zeros((2, 3)), np.zeros((2, 3), "f4"), TypeError, "data must be float64"),
    ],
)
def test_bad_arguments_are_refused(x0, data, error, words):
    with pytest.raises(error, match=words):
        lbfgs.minimize(BOWL, x0, data=data)


@pytest.mark.usefixtures("gpu")
def test_bad_bounds_on_a_gpu_are_raised_by_synchronize():
    x0 = to_device(np.zeros((2, 3)))
    result = lbfgs.minimize(BOWL, x0, data=[1, 2, 3], bounds=([[0], [6]], 5))
    with pytest.raises(ValueError, match="the bounds of problem 1"):
        hotloop.synchronize()
    assert to_host(result.ok).tolist() == [True, False]


def test_another_process_loads_what_was_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path))
    folder = tmp_path / "objectives"
    script = (
        "import numpy; from hotloop import lbfgs;"
        f"assert lbfgs.minimize(lbfgs.Objective({BOWL.source!r}), numpy.zeros(1), data=[4]).ok"
    )
    stamps = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], check=True)
        stamps.append([path.stat().st_mtime_ns for path in folder.iterdir()])
    assert stamps[0] == stamps[1] != []
